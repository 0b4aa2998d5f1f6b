"""A fingerprint of what a call runs: its cubins' machine code and its launches' numbers. It needs NVRTC but no GPU."""

import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from hashlib import sha256

from tilewright.kernels.config import Config
from tilewright.kernels.errors import CompileError, SetupError
from tilewright.kernels.family import family, why_illegal
from tilewright.kernels.gpu import RESERVED_SMEM_BYTES, Gpu
from tilewright.kernels.operands import typical_placement
from tilewright.kernels.plan import Address, Field, Int64, Kernel, Launch, Number, Plan, TensorMap
from tilewright.kernels.problem import Problem
from tilewright.kernels.runtime import nvrtc
from tilewright.kernels.runtime.cache import CubinCache

_FINGERPRINT = re.compile(r"(?P<compiler>\d+(\.\d+)+):[0-9a-f]{16}")
# Instructions, and the banks of literals that they read. Bank 0 is the parameters, and bank 4 the addresses of all the
# source's named constants, read or not.
_CODE_SECTION = re.compile(rb"\.text\.|\.nv\.constant[123]\b")
_THREADS_PER_SM = 2048


class Verdict(StrEnum):
    SAME = "same"
    CHANGED = "changed"
    UNVERIFIED = "unverified"  # this NVRTC cannot rebuild what was measured


@dataclass(frozen=True, slots=True)
class Measured:
    """A config that was timed on a problem, with the fingerprint that it had then."""

    config: Config
    problem: Problem
    gpu: Gpu
    fingerprint: str


def fingerprint(config: Config, problem: Problem, gpu: Gpu, cubins: CubinCache) -> str:
    """NVRTC's version, a colon and a hash. No name or comment enters it. It compiles what the cache lacks."""
    plan, digest = _nominal_plan(config, problem, gpu), sha256()
    built = [replace(cubins, lenient=True).get(launch.kernel) for launch in plan.launches]
    for launch, cubin in zip(plan.launches, built, strict=True):
        registers = re.findall(r"Used (\d+) registers", cubin.report)
        digest.update(machine_code(cubin.image) + repr((registers, _launch_numbers(launch))).encode())
    digest.update(str(plan.workspace_bytes).encode())
    return f"{_compiler_of(built[0].image)}:{digest.hexdigest()[:16]}"


def compiler_in(stored: str) -> str | None:
    """The version of NVRTC in a stored fingerprint. The first release's, hashes of text, have none."""
    found = _FINGERPRINT.fullmatch(stored)
    return found["compiler"] if found else None


def verify(measured: Sequence[Measured], cubins: CubinCache) -> list[Verdict]:
    """Whether each would run today what it ran then. The kernels compile in parallel."""
    legal = (it for it in measured if _is_of_this_nvrtc(it) and not why_illegal(it.config, it.problem, it.gpu))
    plans = (_nominal_plan(it.config, it.problem, it.gpu) for it in legal)
    replace(cubins, lenient=True).build(launch.kernel for plan in plans for launch in plan.launches)
    return [_verdict(it, cubins) for it in measured]


def machine_code(image: bytes) -> bytes:
    """The contents of the cubin's code sections. A cubin is a 64-bit ELF file."""
    (table,) = struct.unpack_from("<Q", image, 0x28)
    entry_bytes, count, names_index = struct.unpack_from("<3H", image, 0x3A)
    sections = [struct.unpack_from("<I20x2Q", image, table + index * entry_bytes) for index in range(count)]
    names = sections[names_index][1]
    return b"".join(image[at : at + size] for name, at, size in sections if _CODE_SECTION.match(image, names + name))


def _verdict(it: Measured, cubins: CubinCache) -> Verdict:
    if not _is_of_this_nvrtc(it):
        return Verdict.UNVERIFIED
    if why_illegal(it.config, it.problem, it.gpu):
        return Verdict.CHANGED
    try:
        current = fingerprint(it.config, it.problem, it.gpu, cubins)
    except CompileError:
        return Verdict.UNVERIFIED if cubins.frozen else Verdict.CHANGED
    if compiler_in(current) != compiler_in(it.fingerprint):
        return Verdict.UNVERIFIED
    return Verdict.SAME if current == it.fingerprint else Verdict.CHANGED


def _is_of_this_nvrtc(it: Measured) -> bool:
    """As far as the library tells: only a cubin holds the patch level."""
    with suppress(SetupError):
        return (compiler := compiler_in(it.fingerprint)) is not None and f"{compiler}.".startswith(f"{_release()}.")
    return False


def _release() -> str:
    return ".".join(map(str, nvrtc.version()))


def _compiler_of(image: bytes) -> str:
    found = re.search(rb"release \d+\.\d+, V(\d+\.\d+\.\d+)", image)
    return found[1].decode() if found else _release()


def _nominal_plan(config: Config, problem: Problem, gpu: Gpu) -> Plan:
    return family(config.family).plan(config, problem, gpu, typical_placement(problem), partial(_nominal_ctas, gpu))


def _nominal_ctas(gpu: Gpu, kernel: Kernel) -> int:
    """It stands in for the driver's count of resident CTAs, so that a machine with no GPU plans the same launches."""
    each_sm = min(gpu.smem_per_sm_bytes // (kernel.smem_bytes + RESERVED_SMEM_BYTES), _THREADS_PER_SM // kernel.threads)
    return gpu.sm_count * each_sm // kernel.cluster * kernel.cluster


def _launch_numbers(launch: Launch) -> list[int | str]:
    kernel = launch.kernel
    parameters = [number for field in launch.fields for number in _field_numbers(field)]
    while parameters[-1:] == [0]:  # a new switch at the end, left off, changes only the kernels whose code reads it
        parameters.pop()
    return [*map(int, (launch.grid, kernel.threads, kernel.smem_bytes, kernel.cluster)), *parameters]


def _field_numbers(field: Field) -> Iterator[int | str]:
    match field:
        case TensorMap():
            yield str(field.element)
            sizes = *field.extents, *field.strides_bytes, *field.box, field.swizzle_bytes
            yield from map(int, (field.address.offset_bytes, *sizes))
            if field.short_fetches:
                yield "short fetches"
        case Address():
            yield int(field.offset_bytes)
        case Number():
            yield str(field.dtype)
        case Int64():
            yield int(field.value)
        case _:
            yield int(field)

"""A kernel's source: what its parts' declarations generate, and the `.cuh` files of those parts alone."""

import inspect
from functools import cache, lru_cache, reduce
from itertools import groupby
from pathlib import Path

from tilewright.kernels.common.epilogue.cuda import epilogue_source
from tilewright.kernels.cuda import constants, prelude, read_sources
from tilewright.kernels.plan import Kernel
from tilewright.kernels.tma.part import Barrier, Kind
from tilewright.kernels.tma.tile import PRODUCER_REGISTERS
from tilewright.kernels.tma.traits import Allocation, KernelTraits


@lru_cache(maxsize=4096)
def gemm_kernel(traits: KernelTraits) -> Kernel:
    tile, allocations = traits.tile, list(traits.allocations())
    barrier_addresses, init_barriers = _barriers([barrier for part in traits.parts for barrier in part.barriers()])
    pieces = [
        prelude(),
        epilogue_source(tile.signature),
        read_sources(__file__, "ptx"),
        tile.source(),
        constants(PRODUCER_REGISTERS=PRODUCER_REGISTERS, CONSUMER_REGISTERS=traits.consumer_registers),
        "".join(map(_buffer, allocations)),
        barrier_addresses,
        traits.params.source(),
    ]
    included: set[str] = set()
    for kind, group in groupby(traits.parts, lambda part: part.kind):
        parts = list(group)
        pieces += [init_barriers] * (kind is Kind.KERNEL)
        for part in parts:
            files = [text for text in _device_code(type(part).__mro__[:-1]) if text not in included]
            included.update(files)
            pieces += part.definitions(), *files
        pieces.append(_alias(kind, [part.device_type for part in parts if part.device_type]))
    last, offset, pitch = allocations[-1]
    smem_bytes = offset + last.bytes + last.per_stage * (tile.config.stages - 1) * pitch
    source = "\n".join(filter(None, pieces))
    return Kernel("tilewright_gemm", source, traits.gpu.arch, tile.threads, smem_bytes, tile.cluster.size)


@cache
def _device_code(classes: tuple[type, ...]) -> list[str]:
    """The `.cuh` files beside a part's class and beside its base classes, the bases' first."""
    files = dict.fromkeys(Path(inspect.getfile(it)).with_suffix(".cuh") for it in reversed(classes))
    return [file.read_text(encoding="utf-8") for file in files if file.exists()]


def _alias(kind: Kind, types: list[str]) -> str:
    """The name by which the kernel knows its parts of one kind."""
    match kind:
        case Kind.SCHEDULER:
            return constants(Scheduler=reduce(lambda inner, outer: f"{outer}<{inner}>", [*types, "WorkIterator"]))
        case Kind.LOADER:
            return constants(Loaders=f"LoaderList<{', '.join(types)}>")
        case Kind.MAINLOOP:
            return constants(MainLoop=types[0])
        case Kind.EPILOGUE_OP:
            return constants(Epilogue=f"EpilogueOps<{', '.join(types)}>")
    return ""


def _buffer(allocation: Allocation) -> str:
    (name, size_bytes, alignment, per_stage), offset, pitch = allocation
    at = f"{name.upper()}_AT"
    text = f"constexpr int {at} = {offset}, {name.upper()}_BYTES = {size_bytes};\n"
    if per_stage:
        text += f"DEVICE int {name}_at(u32 stage) {{ return {at} + stage * {pitch}; }}\n"
    return text + f"static_assert(({at} | {pitch * per_stage}) % {alignment} == 0);\n"


def _barriers(declared: list[Barrier]) -> tuple[str, str]:
    """The functions that give their addresses, and the function that initialises them."""
    copies = {barrier.name: barrier.copies for barrier in declared}
    addresses, inits, first = "", "", 0
    for name, count in copies.items():
        addresses += (
            f"DEVICE u32 {name}_barrier(int i = 0) {{ return shared_address(BARRIERS_AT + 8 * ({first} + i)); }}\n"
        )
        first += count
    for count, names in groupby(copies, copies.__getitem__):
        inits += f"  UNROLL for (int i = 0; i < {count}; ++i) {{\n"
        for name in names:
            arrivals = " + ".join([str(barrier.arrivals) for barrier in declared if barrier.name == name])
            inits += f"    mbarrier_init({name}_barrier(i), {arrivals});\n"
        inits += "  }\n"
    addresses += f"static_assert(8 * {first} <= BARRIERS_BYTES);\n"
    return addresses, f"DEVICE void init_barriers() {{\n{inits}  fence_mbarrier_init();\n}}\n"

"""A plan bound to a device, with its parameters prebuilt so that a call only writes addresses and numbers."""

import ctypes
import struct
from collections.abc import Callable
from functools import partial
from threading import Lock
from typing import Any

from tilewright.kernels.config import Config
from tilewright.kernels.dtypes import DType
from tilewright.kernels.errors import ConfigError
from tilewright.kernels.family import family, why_illegal
from tilewright.kernels.operands import WORKSPACE, Placement, operands
from tilewright.kernels.plan import FIELD_BYTES, Address, Field, Int64, Kernel, Launch, Number, Plan, TensorMap
from tilewright.kernels.problem import Problem
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.kernels.runtime.driver import Device

_PARAMETER_BYTES = 4096  # the most that a kernel takes

Writer = Callable[[Any], None]


class Executable:
    """Call it with a stream, then each slot's address or number, then the workspace's address if it has one."""

    def __init__(self, plan: Plan, slots: list[str], device: Device, pdl: bool) -> None:
        self.workspace_bytes = plan.workspace_bytes
        self._writers: dict[str, list[Writer]] = {slot: [] for slot in slots + [WORKSPACE] * (plan.workspace_bytes > 0)}
        self._memory: list[Any] = []  # the driver holds raw pointers into these
        self._launchers = [device.launcher(it.kernel, it.grid, self._pack(it, device), pdl) for it in plan.launches]
        self._writes = [(write, place) for place, writers in enumerate(self._writers.values()) for write in writers]
        self._lock = Lock()  # the parameters are shared, and the driver releases the GIL before it copies them

    def __call__(self, stream: int, *values: float) -> None:
        with self._lock:
            for write, place in self._writes:
                write(values[place])
            for launch in self._launchers:
                launch(stream)

    def _pack(self, launch: Launch, device: Device) -> int:
        """Lays out the kernel's struct, and returns the address of the list of arguments that holds it."""
        memory = ctypes.create_string_buffer(_PARAMETER_BYTES + 128)
        base = ctypes.addressof(memory)
        start = offset = -base % 128
        for field in launch.fields:
            size = FIELD_BYTES[type(field)]
            offset += (start - offset) % size
            self._place(field, memory, offset, device)
            offset += size
        arguments = ctypes.c_void_p(base + start)
        self._memory += [memory, arguments]
        return ctypes.addressof(arguments)

    def _place(self, field: Field, memory: Any, offset: int, device: Device) -> None:
        match field:
            case TensorMap(address=address):
                self._follow(address, device.map_writer(field, ctypes.addressof(memory) + offset))
            case Address():
                self._follow(field, partial(struct.Struct("Q").pack_into, memory, offset))
            case Number(slot, dtype):
                number = (ctypes.c_double if dtype is DType.FP64 else ctypes.c_float).from_buffer(memory, offset)
                self._writers[slot].append(partial(setattr, number, "value"))
            case Int64(value):
                struct.pack_into("Q", memory, offset, value % 2**64)
            case _:
                struct.pack_into("i" if field < 0 else "I", memory, offset, field)

    def _follow(self, address: Address, write: Writer) -> None:
        offset = address.offset_bytes
        self._writers[address.slot].append((lambda base: write(base + offset)) if offset else write)


def bind(
    config: Config,
    problem: Problem,
    placement: Placement,
    device: Device,
    cubins: CubinCache,
    *,
    pdl: bool = True,
    sm_limit: int | None = None,
    zero_tail: bool = False,
) -> Executable:
    """Checks the config, loads its kernels (compiling those that the cache lacks), and prepares its launches.

    With `zero_tail`, groups of rows leave zeros in the outputs' rows past the last group. Otherwise those rows stay.
    """
    if reason := why_illegal(config, problem, device.gpu):
        raise ConfigError(f"The config `{config}` cannot run {problem}: {reason}.")

    def resident(kernel: Kernel) -> int:
        device.load(kernel, cubins)
        fitting = device.resident_ctas(kernel)
        allowed = min(fitting, sm_limit or fitting) // kernel.cluster * kernel.cluster  # CTAs spread, one to an SM
        if not allowed:
            raise ConfigError(f"The config `{config}` needs {kernel.cluster} SMs together, but has {sm_limit or 0}.")
        return allowed

    plan = family(config.family).plan(config, problem, device.gpu, placement, resident, zero_tail)
    for launch in plan.launches:
        device.load(launch.kernel, cubins)
    return Executable(plan, list(operands(problem)), device, pdl)

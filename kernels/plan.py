"""A call described as data: the kernels to launch, and how the caller's values fill their parameters."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tilewright.kernels.dtypes import DType


@dataclass(frozen=True, slots=True)
class Kernel:
    """One `extern "C"` function that takes a single struct by value, and the resources that its source assumes.

    On sm_90 and later it must run `griddepcontrol.wait` before it touches global memory.
    """

    name: str
    source: str = field(repr=False)
    arch: str
    threads: int
    smem_bytes: int = 0
    cluster: int = 1


@dataclass(frozen=True, slots=True)
class Address:
    """A pointer: the slot's address, plus an offset."""

    slot: str
    offset_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Number:
    """The slot's Python number, as a float or a double at the start of 8 bytes."""

    slot: str
    dtype: DType


@dataclass(frozen=True, slots=True)
class Int64:
    value: int


@dataclass(frozen=True, slots=True)
class TensorMap:
    """A TMA descriptor. Axes run from the contiguous one outwards, and that one has no stride."""

    address: Address
    element: str  # a DType, or "tf32", which is rounded as it loads
    extents: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int  # 16 means none
    short_fetches: bool = False  # L2 fetches 128 bytes around a miss, and not 256


Field = Address | Number | Int64 | TensorMap | int  # a plain int has 32 bits
FIELD_BYTES = {TensorMap: 128, Address: 8, Number: 8, Int64: 8, int: 4, bool: 4}


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: Kernel
    grid: int
    fields: tuple[Field, ...]  # the parameter struct, flattened; each field is aligned to its own size


@dataclass(frozen=True, slots=True)
class Plan:
    """Launches in stream order. The workspace is 256-byte aligned, holds anything at first, and is dead afterwards."""

    launches: tuple[Launch, ...]
    workspace_bytes: int = 0


Residency = Callable[[Kernel], int]  # how many CTAs of a kernel may run at once: whole clusters, within any SM limit

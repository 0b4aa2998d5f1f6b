"""A kernel is a list of parts. Each is a class in a `.py` file, and device code in the `.cuh` file of the same name."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, ClassVar, NamedTuple

from tilewright.kernels.common.finish_reduction import Partials
from tilewright.kernels.common.repack import Copy
from tilewright.kernels.common.survey import Survey
from tilewright.kernels.dtypes import DType
from tilewright.kernels.operands import Placement
from tilewright.kernels.params import Param
from tilewright.kernels.problem import Major, Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.config import TmaConfig
from tilewright.kernels.tma.cost_constants import CostConstants
from tilewright.kernels.tma.schedule import Configs, Counts, TileSchedule
from tilewright.kernels.tma.tile import CtaTile
from tilewright.kernels.views import MatrixView, Workspace
from tilewright.layouts.tiling import Tiling


class Kind(IntEnum):
    """In the order of the source. The first and the last are the frame that every kernel has."""

    PIPELINE = auto()
    SCHEDULER = auto()
    LOADER = auto()
    MAINLOOP = auto()
    EPILOGUE_OP = auto()
    KERNEL = auto()


class Buffer(NamedTuple):
    """Shared memory. Device code gets `NAME_AT` and `NAME_BYTES`, and `name_at(stage)` if each stage has one."""

    name: str
    bytes: int
    alignment: int
    per_stage: bool = False


class Barrier(NamedTuple):
    """mbarriers. Device code gets `name_barrier(index)`. The arrivals that parts declare under one name add up."""

    name: str
    arrivals: int | str  # a number, or device code
    copies: int = 1


class Term(Enum):
    """Where in the cost model a part's time goes."""

    ISSUE_NS = auto()  # what the producer warpgroup takes for a k-tile
    SERIAL_NS = auto()  # what a consumer takes for a k-tile, beside its MMAs
    DECODE_NS = auto()  # what an SM's arithmetic units take to decode a k-tile
    VALUE_NS = auto()  # what the epilogue takes for each of a thread's values
    FIXUP_US = auto()  # adding up a split of K, in the busiest CTA


@dataclass(slots=True)
class Call:
    """What parameters take their values from."""

    schedule: TileSchedule
    placement: Placement
    views: dict[str, MatrixView]  # by slot
    grid: int
    last_tile_moves: tuple[bool, bool]  # back along M, and back along N
    zero_tail: bool
    workspace: Workspace
    copies: list[Copy] = field(default_factory=list)  # that a repack must make first
    splits: list[Copy] = field(default_factory=list)  # the same, into bf16 pieces
    survey: Survey | None = None  # that the same kernel must make
    partials: list[Partials] = field(default_factory=list)  # that a kernel of its own must combine afterwards

    @property
    def config(self) -> TmaConfig:
        return self.schedule.config

    @property
    def problem(self) -> Problem:
        return self.schedule.problem


Rules = Iterable[tuple[bool, str]]  # what must hold, and what is wrong if it does not; each may rely on those before
Costs = Iterable[tuple[Term, Counts]]
Declared = Iterable[Param[Call]]
Tensors = dict[str, Any]  # by slot: a number, or a (batch, rows, columns) torch tensor


class Part:
    """Its class answers for every config at once, and an instance for one kernel. The defaults declare nothing."""

    kind: ClassVar[Kind]
    device_type = ""  # what the kernel's list of the parts of this kind names

    @classmethod
    def problem_rules(cls, problem: Problem, signature: Signature) -> Rules:
        return ()

    @classmethod
    def config_rules(cls, c: TmaConfig, signature: Signature) -> Rules:
        return ()

    @classmethod
    def is_used(cls, c: TmaConfig) -> bool:
        return True

    @classmethod
    def registers(cls, tiling: Tiling, signature: Signature, swap: bool) -> int:
        """What a consumer thread needs for this part's work, beside the accumulators."""
        return 0

    @classmethod
    def allows_overlap(cls, schedule: TileSchedule, signature: Signature) -> tuple[Counts, Counts]:
        """Whether the last tile may move back over its neighbour, along M and along N. Both then write that place."""
        return True, True

    @classmethod
    def costs(cls, schedule: TileSchedule, signature: Signature, k: CostConstants) -> Costs:
        """Zero for the configs that do not use this part."""
        return ()

    @classmethod
    def reference(cls, problem: Problem, tensors: Tensors) -> Tensors:
        """The entries that this part adds or changes, computed by torch from those before."""
        return {}

    def __init__(self, tile: CtaTile) -> None:
        self.tile = tile

    def fit_rules(self) -> Rules:
        return ()

    def buffers(self) -> Iterable[Buffer]:
        return ()

    def barriers(self) -> Iterable[Barrier]:
        return ()

    def useful_stages(self) -> int | None:
        """If more would be slower, though they fit."""
        return None

    def held_registers(self) -> int:
        """What a consumer thread keeps for this part throughout the main loop."""
        return 0

    def params(self) -> Declared:
        return ()

    def definitions(self) -> str:
        """Generated device code, which stands before the part's `.cuh` file."""
        return ""


class MainLoop(Part):
    kind = Kind.MAINLOOP
    promotes = False  # it waits for each k-tile's MMAs, whose second set of accumulators leaves few registers
    decodes = False  # it brings B to the MMAs through registers, from a packed weight
    products = 1  # MMAs on each accumulator, for each step along K
    calibration = "general"  # which fit of the cost model prices its kernels

    @classmethod
    def multiplied(cls, signature: Signature) -> DType:
        """What its MMAs take."""
        return signature.dtype

    @classmethod
    def growths(cls, c: Configs) -> tuple[Counts, Counts]:
        """How many times its given size A has in a stage, and B."""
        return 1, 1

    @classmethod
    def depths(cls, signature: Signature) -> list[int]:
        """The values that `tile_k` may take, rising."""
        raise NotImplementedError

    @classmethod
    def loaded_majors(cls, signature: Signature) -> tuple[Major, Major]:
        """How it wants A and B in shared memory. An operand that lies otherwise is repacked."""
        raise NotImplementedError

    @classmethod
    def suits(cls, tiling: Tiling) -> bool:
        return True


def first_broken(rules: Rules) -> str | None:
    return next((reason for holds, reason in rules if not holds), None)

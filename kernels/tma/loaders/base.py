"""What loaders share."""

from typing import ClassVar

from tilewright.kernels.dtypes import DType
from tilewright.kernels.problem import Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.part import Call, Kind, Part


class Loader(Part):
    kind = Kind.LOADER
    axis: ClassVar[int]  # of a loader of one operand: 0 for A, whose rows run along M, and 1 for B
    reads_pieces: ClassVar[bool] = False  # which `split_fp32` must first write to the workspace

    @classmethod
    def repacked(cls, problem: Problem, signature: Signature) -> list[DType]:
        """The dtype of each matrix that must first be copied into the workspace, for this loader to read it."""
        return []

    def issued_bytes(self, call: Call) -> int:
        """What the producer thread's bulk copies bring to a stage for this loader."""
        return 0

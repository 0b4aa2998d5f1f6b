"""An epilogue op from outside the package: it writes each result once more, unrounded, into the workspace."""

from dataclasses import replace

from tilewright.kernels.dtypes import DType
from tilewright.kernels.params import Param, matrix
from tilewright.kernels.tma.epilogue.base import EpilogueOp


class Fp32Copy(EpilogueOp):
    device_type = "Fp32Copy"

    def params(self):
        yield Param("copy", matrix("float"), _allocate)


def _allocate(call):
    return call.workspace.allocate_like(replace(call.views["out"], dtype=DType.FP32), 4)

"""The kernel that overwrites a chunk of logits with the gradient of their cross entropy, and sums its columns."""

from functools import cache
from typing import NamedTuple

from tilewright.kernels.common.elementwise import ElementwiseKernel, elementwise_kernel
from tilewright.kernels.common.vectors import VECTOR, vector_source
from tilewright.kernels.cuda import constants
from tilewright.kernels.dtypes import DType
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.params import FAST_DIVMOD, Param, Params, int_param, slot_param
from tilewright.kernels.plan import Kernel, Plan, Residency
from tilewright.kernels.problem import Problem

DTYPES = (DType.BF16, DType.FP16)
FIRST_CAPABILITY = 80  # that converts to bf16
RUN = 64  # the rows of which a thread leaves one partial sum

# The elements of each tensor, in a call's order. `class_weight` and the sums may be null.
SLOTS = {
    "chunk": "Vector",
    "target": "const int",
    **dict.fromkeys(("log_sum", "others", "mass", "hit", "smoothed", "spread", "class_weight", "reach"), "const float"),
    **dict.fromkeys(("sums", "bounds"), "float"),
}


class LogitGradient(NamedTuple):
    """The chunk's rows are `pitch` apart, in whole vectors. Padding is overwritten too. The sums are [runs, pitch]."""

    rows: int
    classes: int
    pitch: int
    dtype: DType

    @property
    def runs(self) -> int:
        return -(-self.rows // RUN)

    @property
    def items(self) -> int:
        return self.runs * (self.pitch // VECTOR)

    def plan(self, gpu: Gpu, resident: Residency) -> Plan:
        return Plan((logit_gradient_kernel(self.dtype, gpu).launch(self, self.items, resident),))


@cache
def logit_gradient_kernel(dtype: DType, gpu: Gpu) -> ElementwiseKernel[LogitGradient]:
    params: list[Param[LogitGradient]] = [
        *map(slot_param, SLOTS, SLOTS.values()),
        *map(int_param, ("rows", "classes", "items")),
        Param("row_vectors", FAST_DIVMOD, lambda call: call.pitch // VECTOR),
    ]
    return elementwise_kernel("logit_gradient", vector_source(dtype) + constants(RUN=RUN), Params(params), gpu)


def kernels_after(problem: Problem, gpu: Gpu) -> tuple[Kernel, ...]:
    """What a warm-up adds for a product that may be the logits of `linear_cross_entropy`."""
    follows = "row_logsumexp" in problem.epilogue.ops and problem.dtype in DTYPES and gpu.capability >= FIRST_CAPABILITY
    return (logit_gradient_kernel(problem.dtype, gpu).kernel,) if follows else ()

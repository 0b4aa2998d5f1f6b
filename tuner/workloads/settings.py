"""What the user says beside a workload argument, where the argument itself leaves it open."""

from dataclasses import dataclass

from tilewright.kernels.dtypes import DType
from tilewright.kernels.problem import Major


@dataclass(frozen=True, slots=True)
class ReadSettings:
    dtype: DType | None = None  # else a model's own, else bf16
    tf32: bool = False  # for every fp32 product, since a trace or a config.json cannot say
    a_major: Major = Major.K
    b_major: Major = Major.K
    tokens: tuple[int, ...] = ()  # the values of M for a model's layers
    tp: tuple[int, ...] = (1,)  # tensor-parallel ranks
    fused: bool = True  # q with k and v, and gate with up, as servers run them
    transformers: bool = False  # as its modules run them: unfused, and each in the dtype that it computes in
    backward: bool = False
    groups: tuple[str, ...] = ()  # keep only these

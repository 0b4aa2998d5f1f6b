"""torch's matrix products as calls, whether a profiler trace names them or a recording sees them run."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.tuner.workloads.calls import Call, Tensor

# Each operator's arguments in the order of its schema. `linear` and `matmul` only wrap these.
ATEN_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "_int_mm"), ("a", "b", "out_dtype")),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_"), ("c", "a", "b", "beta", "alpha")),
    "_addmm_activation": ("c", "a", "b", "beta", "alpha", "use_gelu"),
    "_scaled_mm": ("a", "b", "scale_a", "scale_b", "bias", "scale_out", "out_dtype", "fast_accum"),
    "_grouped_mm": ("a", "b", "offsets", "bias", "out_dtype"),
    "_scaled_grouped_mm": ("a", "b", "scale_a", "scale_b", "offsets", "bias", "scale_out", "out_dtype", "fast_accum"),
}


def aten_call(operator: str, arguments: Sequence[Any], name_dtype: Callable[[Any], str] = str) -> Call:
    """`arguments` has a Tensor for each tensor; `name_dtype` spells an `out_dtype`."""
    names = ATEN_PRODUCTS[operator]
    out = arguments[-1] if isinstance(arguments[-1], Tensor) and len(arguments) > names.index("b") + 1 else None
    if names[-1] == "alpha" and sum(not isinstance(each, Tensor) for each in arguments) == 3:
        names = ("c", "a", "b", "out_dtype", "beta", "alpha")  # the overload that takes a dtype
    given = {name: value for name, value in zip(names, arguments, strict=False) if value is not None}
    beta, out_dtype = given.get("beta", 1.0), given.get("out_dtype")
    c, bias = given.get("c") if beta else None, given.get("bias")
    if c and len(c.shape) == 1 and beta == 1:  # how F.linear passes its bias
        c, bias = None, c
    return Call(
        given["a"],
        given["b"],
        c=c,
        alpha=given.get("alpha", 1.0),
        beta=beta if c else 1.0,
        bias=bias,
        activation={False: "relu", True: "gelu_tanh"}[bool(given["use_gelu"])] if "use_gelu" in given else None,
        scale_a=given.get("scale_a"),
        scale_b=given.get("scale_b"),
        fast_accum=bool(given.get("fast_accum")),
        offsets=given.get("offsets"),
        out=out,
        out_dtype=None if out_dtype is None or isinstance(out_dtype, Tensor) else name_dtype(out_dtype),
    )

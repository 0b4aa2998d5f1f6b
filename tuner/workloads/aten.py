"""torch's matrix products as calls, whether a profiler trace names them or a recording sees them run."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.kernels.errors import UnsupportedError
from tilewright.tuner.workloads.calls import Call, Tensor, scales

_SCALE_LISTS = ("scales_a", "recipe_a", "swizzle_a", "scales_b", "recipe_b", "swizzle_b")

# Each operator's arguments in the order of its schema. `linear` and `matmul` only wrap these.
ATEN_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "_int_mm"), ("a", "b", "out_dtype")),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_", "addmv", "addmv_"), ("c", "a", "b", "beta", "alpha")),
    "_addmm_activation": ("c", "a", "b", "beta", "alpha", "use_gelu"),
    "_scaled_mm": ("a", "b", "scale_a", "scale_b", "bias", "scale_out", "out_dtype", "fast_accum"),
    "_grouped_mm": ("a", "b", "offsets", "bias", "out_dtype"),
    "_scaled_grouped_mm": ("a", "b", "scale_a", "scale_b", "offsets", "bias", "scale_out", "out_dtype", "fast_accum"),
    "_scaled_mm_v2": ("a", "b", *_SCALE_LISTS, "bias", "out_dtype", "contraction", "fast_accum"),
    "_scaled_grouped_mm_v2": ("a", "b", *_SCALE_LISTS, "offsets", "bias", "out_dtype", "contraction", "fast_accum"),
}
# torch's ScalingType of A and of B.
_PER_TENSOR, _PER_ROW, _PER_BLOCK = ([0], [0]), ([1], [1]), ([4], [5])


def aten_call(operator: str, arguments: Sequence[Any], name_dtype: Callable[[Any], str] = str) -> Call:
    """`arguments` has a Tensor for each tensor; `name_dtype` spells an `out_dtype`."""
    names = ATEN_PRODUCTS[operator]
    out = arguments[-1] if isinstance(arguments[-1], Tensor) and len(arguments) > names.index("b") + 1 else None
    if names[-1] == "alpha" and sum(not isinstance(each, Tensor) for each in arguments) == 3:
        names = ("c", "a", "b", "out_dtype", "beta", "alpha")  # the overload that takes a dtype
    given = {name: value for name, value in zip(names, arguments, strict=False) if value is not None}
    if operator in ("mv", "addmv", "addmv_"):
        given |= {name: given[name].as_column() for name in ("b", "c") if name in given}
        out = out and out.as_column()
    if "scales_a" in given:
        given |= _scales_by_recipe(given)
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


def _scales_by_recipe(given: dict[str, Any]) -> dict[str, Tensor]:
    recipes = given.get("recipe_a"), given.get("recipe_b")
    if recipes == _PER_BLOCK:  # torch pads the tensors of block scales
        (m, k), (*groups, _, n) = given["a"].shape[-2:], given["b"].shape
        return scales("block", m, n, k, *groups)
    if recipes not in (_PER_TENSOR, _PER_ROW):
        raise UnsupportedError("Kernels take scales per tensor, per row, or per 1x128 block of A and 128x128 of B.")
    return {"scale_a": given["scales_a"][0], "scale_b": given["scales_b"][0]}

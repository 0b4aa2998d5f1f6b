"""The products that users call."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.kernels.arguments.keywords import CallKey, activation_name, split_keywords, split_siblings
from tilewright.kernels.config import Config
from tilewright.kernels.epilogue.function import Epilogue
from tilewright.kernels.epilogue.trace import Activation
from tilewright.kernels.errors import ArgumentError
from tilewright.operators.call import run

Array = Any  # a tensor, or anything with DLPack

# The keys of the commonest calls are made beforehand.
_PLAIN, _INTO_OUT = CallKey(), CallKey(("a", "b", "out"))
_LINEAR, _BIASED_LINEAR = (CallKey(names, weight_layout=True) for names in (("a", "b"), ("a", "b", "bias")))


def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    bias: Array | None = None,
    activation: Activation | str | None = None,
    epilogue: Epilogue | None = None,
    scale_a: Array | None = None,
    scale_b: Array | None = None,
    fast_accum: bool = False,
    out: Array | None = None,
    out_dtype: torch.dtype | None = None,
    config: Config | None = None,
) -> Any:
    """`epilogue(activation(alpha * (a @ b) + beta * c + bias))` in one kernel, with the shapes of `torch.matmul`.

    `scale_a` and `scale_b` multiply the product: per tensor, per row and column, or per block, told apart by shape.
    `c` may be `out`. It returns a tensor, or a tuple if the epilogue returns one.
    """
    if (
        c is None and bias is None and activation is None and epilogue is None and scale_a is None and scale_b is None
        and out_dtype is None and config is None and type(alpha) is float and alpha == 1.0
        and not fast_accum
    ):  # fmt: skip
        if out is None:
            return run(_PLAIN, (a, b))
        if type(out) is torch.Tensor:
            return run(_INTO_OUT, (a, b, out))
    return run(*split_keywords(
        a, b, c, alpha, beta, bias, activation, epilogue, scale_a, scale_b, fast_accum, out, out_dtype, config
    ))  # fmt: skip


def linear(x: Array, weight: Array, bias: Array | None = None, *, activation: Activation | str | None = None) -> Any:
    """`activation(x @ weight.T + bias)`, with the shapes of `torch.nn.functional.linear`."""
    call_key, values = (_LINEAR, (x, weight)) if bias is None else (_BIASED_LINEAR, (x, weight, bias))
    if activation is not None:
        call_key = CallKey(call_key.names, activation_name(activation), weight_layout=True)
    return run(call_key, values)


def gated_linear(x: Array, weight: Array, *, activation: Activation | str | None = "silu") -> Any:
    """`activation(x @ gate.T) * (x @ up.T)` in one kernel. `weight` is the pair (gate, up), or the two stacked."""
    is_pair = isinstance(weight, (tuple, list))
    if is_pair and len(weight) != 2:
        raise ArgumentError(f"Expected a stacked weight or the pair (gate, up), but got {len(weight)} weights.")
    names, values = (("a", "b", "b_up"), (x, *weight)) if is_pair else (("a", "b"), (x, weight))
    name = None if activation is None else activation_name(activation)
    return run(CallKey(names, name, gated=True, weight_layout=True), values)


def sibling_linear(
    x: Array,
    weights: Sequence[Array],
    biases: Sequence[Array | None] | None = None,
    *,
    activation: Activation | str | None = None,
    epilogue: Epilogue | None = None,
) -> tuple[Any, ...]:
    """`epilogue(activation(x @ weight.T + bias))` for each of two to four weights of any heights, in one kernel.

    An input of the epilogue that is bound to a tuple has an entry for each weight, and any other is shared.
    It returns a result for each weight: a tensor, or a tuple if the epilogue returns several.
    """
    call_key, values = split_siblings(x, weights, bias=biases, activation=activation, epilogue=epilogue)
    flat = run(CallKey(call_key.names, call_key.activation, call_key.recipe, weight_layout=True), values)
    each = len(flat) // len(weights)
    return flat if each == 1 else tuple([flat[first : first + each] for first in range(0, len(flat), each)])


def grouped_gemm(a: Array, b: Array, offsets: Array | None, **like_gemm: Any) -> Any:
    """Groups whose cumulative ends are the int32 `offsets`, which stay on the device, as in `torch._grouped_mm`.

    The offsets cut the rows of a [M, K] for b [G, K, N]; the sum of a [M, K] and b [K, N], giving [G, M, N]; or the
    columns of b [K, N] for a [G, M, K]. What lies past the last offset is not read, and is zero in a new result.
    """
    if offsets is None and not (ranks := (getattr(a, "ndim", 3), getattr(b, "ndim", 3))) == (3, 3):
        raise ArgumentError(f"Expected offsets for operands of {ranks[0]} and {ranks[1]} dimensions, but got None.")
    return run(*split_keywords(a, b, offsets=offsets, **like_gemm))

"""The products that users call."""

from numbers import Number, Real
from typing import Any

import torch

from tilewright.kernels.config import Config
from tilewright.kernels.epilogue.function import Epilogue
from tilewright.kernels.epilogue.trace import Activation
from tilewright.kernels.errors import ArgumentError, ArgumentTypeError, ShapeError
from tilewright.kernels.operands import OUT_SLOTS
from tilewright.kernels.posing.terms import compose
from tilewright.operators.form import GATED, LINEARS, PLAIN, PRODUCTS, Form
from tilewright.operators.routing import as_tensor, multiply

Array = Any  # a tensor, or anything with DLPack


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
        c is None and epilogue is None and scale_a is None and scale_b is None and out is None and out_dtype is None
        and config is None and type(alpha) is float and alpha == 1.0 and not fast_accum
    ):  # fmt: skip
        if bias is None and activation is None:
            return multiply(PLAIN, a, b)
        if bias is None or isinstance(bias, torch.Tensor):
            return _multiply_layer(PRODUCTS, a, b, bias, activation)
    return multiply_any(
        a, b, c, alpha=alpha, beta=beta, bias=bias, activation=activation, epilogue=epilogue,
        scale_a=scale_a, scale_b=scale_b, fast_accum=fast_accum, out=out, out_dtype=out_dtype, config=config,
    )  # fmt: skip


def linear(x: Array, weight: Array, bias: Array | None = None, *, activation: Activation | str | None = None) -> Any:
    """`activation(x @ weight.T + bias)`, with the shapes of `torch.nn.functional.linear`."""
    return _multiply_layer(LINEARS, x, weight, bias, activation)


def _multiply_layer(forms: dict[Any, tuple[Form, Form]], a: Array, b: Array, bias: Array, activation: Any) -> Any:
    unbiased, biased = forms[None if activation is None else _name_of(activation)]
    return multiply(unbiased, a, b) if bias is None else multiply(biased, a, b, as_tensor(bias, "bias"))


def gated_linear(x: Array, weight: Array, *, activation: Activation | str | None = "silu") -> Any:
    """`activation(x @ gate.T) * (x @ up.T)` in one kernel. `weight` is the pair (gate, up), or the two stacked."""
    if isinstance(weight, tuple | list):
        if len(weight) != 2:
            raise ArgumentError(f"Expected a stacked weight or the pair (gate, up), but got {len(weight)} weights.")
        gate, up = as_tensor(weight[0], "weight"), as_tensor(weight[1], "weight")
    else:
        weight = as_tensor(weight, "weight")
        if weight.dim() != 2 or weight.shape[0] % 2:
            raise ShapeError(f"Expected a gate's weight and as many rows more, but got {tuple(weight.shape)}.")
        gate, up = weight.chunk(2)
    return multiply(GATED[None if activation is None else _name_of(activation)], x, gate, up)


def grouped_gemm(a: Array, b: Array, offsets: Array | None, **like_gemm: Any) -> Any:
    """Groups whose cumulative ends are the int32 `offsets`, which stay on the device, as in `torch._grouped_mm`.

    The offsets cut the rows of a [M, K] for b [G, K, N]; the sum of a [M, K] and b [K, N], giving [G, M, N]; or the
    columns of b [K, N] for a [G, M, K]. What lies past the last offset is neither read nor written.
    """
    a, b = as_tensor(a, "a"), as_tensor(b, "b")
    if offsets is None and not a.dim() == b.dim() == 3:
        raise ArgumentError(f"Expected offsets for operands of {a.dim()} and {b.dim()} dimensions, but got None.")
    return multiply_any(a, b, offsets=offsets, **like_gemm)


def multiply_any(a: Array, b: Array, c: Array | None = None, **arguments: Any) -> Any:
    a, b, transposed = oriented(a, b, c, arguments)
    form, values, returns_tuple = describe(a, b, c, **arguments)
    result: Any = multiply(form, *values)
    if transposed:
        return result.mT
    return (result,) if returns_tuple and not isinstance(result, tuple) else result


_WITH_GROUPS_OF_COLUMNS = ("offsets", "alpha", "activation", "fast_accum", "out_dtype", "config")


def oriented(a: Array, b: Array, c: Array | None, arguments: dict[str, Any]) -> tuple[Array, Array, bool]:
    """The factors that kernels take, and whether their product is the transpose: columns are grouped as its rows."""
    if arguments.get("offsets") is None:
        return a, b, False
    a, b = as_tensor(a, "a"), as_tensor(b, "b")
    if a.dim() != 3 or b.dim() != 2:
        return a, b, False
    given = arguments if c is None else {"c": c, **arguments}
    if unknown := [name for name in given if name not in _WITH_GROUPS_OF_COLUMNS]:
        raise ArgumentError(
            f"Expected only {', '.join(_WITH_GROUPS_OF_COLUMNS)} with groups of columns, but got {unknown}."
        )
    return b.mT, a.mT, True


def describe(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    bias: Any = None,
    activation: Activation | str | None = None,
    epilogue: Epilogue | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    fast_accum: bool = False,
    out: Any = None,
    out_dtype: torch.dtype | None = None,
    config: Config | None = None,
    offsets: Any = None,
    gated: bool = False,
    **unknown: Any,
) -> tuple[Form, tuple[Any, ...], bool]:
    """A call's form, its values, and whether it returns a tuple."""
    if unknown:
        raise ArgumentTypeError(f"Expected only keywords that ops.gemm takes, but got {', '.join(unknown)}.")
    _expect("activation", activation, str, "an Activation or its name")
    _expect("epilogue", epilogue, Epilogue, "a function decorated with ops.epilogue")
    _expect("out_dtype", out_dtype, torch.dtype, "a torch dtype")
    _expect("config", config, Config, "a Config")
    if epilogue is not None:
        inputs = zip(epilogue.recipe[1], epilogue.values, strict=True)
        if changed := {name: _value(given, name) for name, given in inputs if not isinstance(given, _READY)}:
            epilogue = epilogue(**changed)
    a, b = as_tensor(a, "a"), as_tensor(b, "b")
    for name, factor in (("alpha", alpha), ("beta", beta)):
        if isinstance(factor, complex) and not a.is_complex():
            raise ArgumentTypeError(f"Expected {name} to be real, as a is, but got {factor}.")
    formula, operands, outputs, returns_tuple = compose(
        a, b, None if c is None else _value(c, "c"),
        alpha=_value(alpha, "alpha"), beta=_value(beta, "beta"), bias=None if bias is None else _value(bias, "bias"),
        scale_a=None if scale_a is None else _value(scale_a, "scale_a"),
        scale_b=None if scale_b is None else _value(scale_b, "scale_b"),
        offsets=None if offsets is None else as_tensor(offsets, "offsets"),
        activation=activation, epilogue=epilogue, gated=gated,
    )  # fmt: skip
    if out is not None:
        outs = out if isinstance(out, tuple | list) else (out,)
        if len(outs) != outputs:
            raise ArgumentError(f"Expected a tensor in out for each of {outputs} outputs, but got {len(outs)}.")
        operands.update({slot: as_tensor(each, slot) for slot, each in zip(OUT_SLOTS, outs, strict=False)})
    form = Form(tuple(operands), formula, False, bool(fast_accum), out_dtype, config)
    return form, tuple(operands.values()), returns_tuple


_READY = (torch.Tensor, float, int, torch.SymFloat, torch.SymInt)


def _value(given: Any, name: str) -> Any:
    if isinstance(given, _READY):
        return given
    if isinstance(given, Number):  # NumPy's, for one
        return float(given) if isinstance(given, Real) else given
    return as_tensor(given, name, "a number, a tensor")


def _expect(name: str, given: Any, kind: type, expected: str) -> None:
    if given is not None and not isinstance(given, kind):
        raise ArgumentTypeError(f"Expected {name} to be {expected}, but got {type(given).__name__}.")


def _name_of(activation: Any) -> str:
    _expect("activation", activation, str, "an Activation or its name")
    name = activation.value if isinstance(activation, Activation) else activation
    return name if name in PRODUCTS else Activation(name)  # which raises, with the names that there are

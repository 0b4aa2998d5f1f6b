"""aten's pointwise operators as an epilogue's.

Inductor takes activations apart, and kernels have much quicker code for the whole, so they are put together again.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from tilewright.kernels.epilogue.graph import Node, node
from tilewright.operators.compiler.nodes import CAST, FLOATS, Unfit, aten, name_of, source, value

Formula = Node | float

DTYPES = (*FLOATS, torch.bool)
_GELU_CUBIC, _GELU_LINEAR = 0.044715, math.sqrt(2 / math.pi)


def mul(x: Formula, y: Formula) -> Formula:
    """Powers of two move outwards, which changes no bits."""
    if not isinstance(x, Node):
        return mul(y, x) if isinstance(y, Node) else x * y
    if not isinstance(y, Node):
        core, factor = _factored(x)
        if not (math.isfinite(y) and 2**-60 < abs(factor * y) < 2**60):
            return node("mul", x, y)
        return core if math.isclose(factor * y, 1, rel_tol=1e-12) else node("mul", core, factor * y)
    (x, x_factor), (y, y_factor) = _factored(x, exactly=True), _factored(y, exactly=True)
    return mul(_activation(x, y) or _activation(y, x) or node("mul", x, y), x_factor * y_factor)


def add(x: Formula, y: Formula) -> Formula:
    for one, other in ((x, y), (y, x)):
        if isinstance(other, Node) and one == 1 and other.op == "erf":
            return mul(node("ndtr", mul(other.operands[0], math.sqrt(2))), 2.0)
        if isinstance(other, Node) and one == 1 and other.op == "tanh":
            return mul(node("sigmoid", mul(other.operands[0], 2.0)), 2.0)
    return node("add", x, y)


def _div(x: Formula, y: Formula) -> Formula:
    if not isinstance(y, Node) and 2**-60 < abs(y) < 2**60:
        return mul(x, 1 / y)
    return node("silu", x) if _are_equal(y, add(_exp(node("neg", x)), 1.0)) else node("div", x, y)


def _exp(x: Formula) -> Formula:
    return node("exp2", mul(x, math.log2(math.e)))


def _factored(x: Node, exactly: bool = False) -> tuple[Node, float]:
    match x.op, x.operands:
        case "mul", (Node() as core, float(factor)) if not exactly or math.frexp(factor)[0] == 0.5:
            return core, factor
    return x, 1.0


def _activation(x: Node, gate: Node) -> Node | None:
    if gate.op in ("ndtr", "sigmoid") and _are_equal(gate.operands[0], x):
        return node("gelu" if gate.op == "ndtr" else "silu", x)
    if gate.op == "sigmoid":
        inner = node("add", x, node("mul", node("power", x, 3.0), _GELU_CUBIC))
        if _are_equal(gate.operands[0], node("mul", inner, 2 * _GELU_LINEAR)):
            return node("gelu_tanh", x)
    return None


def _are_equal(x: Formula, y: Formula) -> bool:
    """Constants are, if fp32 cannot tell them apart."""
    if not (isinstance(x, Node) and isinstance(y, Node)):
        return not (isinstance(x, Node) or isinstance(y, Node)) and math.isclose(x, y, rel_tol=2**-24)
    return x is y or (x.op == y.op and bool(x.operands) and all(map(_are_equal, x.operands, y.operands)))


def _comparison(op: str, reflected: bool, x: Formula, y: Formula) -> Formula:
    """An epilogue sees sums before they are rounded, so it would miss a tie with a stored value."""
    if isinstance(x, Node) and isinstance(y, Node):
        raise Unfit("a comparison of two tensors needs the rounded product")
    return node(op, y, x) if reflected else node(op, x, y)


_UNARY = (
    "neg",
    "abs",
    "sqrt",
    "rsqrt",
    "exp2",
    "expm1",
    "log",
    "log1p",
    "sin",
    "cos",
    "tanh",
    "erf",
    "sigmoid",
    "relu",
)
_BUILDERS: dict[Any, Callable[..., Formula]] = {
    **{getattr(aten, op): partial(node, op) for op in (*_UNARY, "silu", "minimum", "maximum", "where")},
    aten.add: lambda x, y, alpha=1.0: add(x, mul(y, alpha)),
    aten.sub: lambda x, y, alpha=1.0: node("sub", x, mul(y, alpha)),
    aten.mul: mul,
    aten.div: _div,
    aten.reciprocal: partial(_div, 1.0),
    aten.exp: _exp,
    aten.pow: partial(node, "power"),
    aten.clamp_min: partial(node, "maximum"),
    aten.clamp_max: partial(node, "minimum"),
    aten.lt: partial(_comparison, "lt", False),
    aten.le: partial(_comparison, "le", False),
    aten.gt: partial(_comparison, "lt", True),
    aten.ge: partial(_comparison, "le", True),
    aten.logical_and: lambda x, y: node("mul", node("ne", x, 0.0), node("ne", y, 0.0)),
    aten.logical_or: lambda x, y: node("maximum", node("ne", x, 0.0), node("ne", y, 0.0)),
    aten.logical_not: lambda x: node("eq", x, 0.0),
    aten.bitwise_and: partial(node, "mul"),
    aten.bitwise_or: partial(node, "maximum"),
    aten.bitwise_not: lambda x: node("eq", x, 0.0),
    torch.ops.prims.fma: lambda x, y, z: add(mul(x, y), z),
    CAST.overloadpacket: lambda x: x,  # Inductor too rounds only what it stores
}
_GIVE_BOOL = frozenset(
    {"lt", "le", "gt", "ge"} | {f"{kind}_{op}" for kind in ("logical", "bitwise") for op in ("and", "or", "not")}
)
_CHEAP = (aten.add, aten.sub, aten.mul, aten.neg, CAST.overloadpacket)


def is_pointwise(call: fx.Node) -> bool:
    if getattr(call.target, "overloadpacket", None) not in _BUILDERS or not isinstance(value(call), torch.Tensor):
        return False
    is_plain = set(call.kwargs) <= {"alpha"} and value(call).dtype in DTYPES
    return is_plain and (value(call).dtype is torch.bool) == (name_of(call) in _GIVE_BOOL)


def is_cheap(call: fx.Node) -> bool:
    """Whether it is worth repeating for each element that its result is broadcast to."""
    return getattr(call.target, "overloadpacket", None) in _CHEAP


def operands(call: fx.Node) -> list[Any]:
    return [source(call)] if call.target is CAST else [*call.args, *call.kwargs.values()]


def apply(call: fx.Node, formulas: list[Formula]) -> Formula:
    return _BUILDERS[call.target.overloadpacket](*formulas)  # type: ignore[union-attr]


def constant(given: Any) -> float | None:
    """The value of a number, or of a tensor that is filled with one."""
    if isinstance(given, fx.Node) and given.target in (aten.full.default, aten.scalar_tensor.default):
        fill, dtype = constant(given.args[given.target is aten.full.default]), value(given).dtype
        if fill is None or dtype not in DTYPES:
            return None
        return float(fill != 0) if dtype is torch.bool else fill
    return float(given) if isinstance(given, int | float) else None

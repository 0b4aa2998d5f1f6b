"""A gate whose two weights are stacked in one, as two products of the halves of that weight."""

from typing import Any

from torch import fx

from tilewright.operators.compiler import pointwise
from tilewright.operators.compiler.columns import columns_of
from tilewright.operators.compiler.editor import Editor
from tilewright.operators.compiler.nodes import aten, same, same_shape, value
from tilewright.operators.compiler.products import Product

_RESHAPES = (aten.reshape.default, aten.view.default)
_WIDTH_STEP = 64  # columns. Halves of such widths stay aligned, and are whole strips of a packed weight


def unstack(product: Product, editor: Editor) -> bool:
    """Whether it was such a gate's."""
    whole, n, addend = product.node, product.n, product.addend
    has_bias_at_most = addend is None or same_shape(value(addend).shape, [n])
    if product.is_batched or not isinstance(n, int) or n % (2 * _WIDTH_STEP) or whole.kwargs or not has_bias_at_most:
        return False
    rows = None
    while len(whole.users) == 1 and (view := next(iter(whole.users))).target in _RESHAPES:
        if not (value(view).dim() and same(value(view).shape[-1], n)):
            return False
        whole, rows = view, list(view.args[1])[:-1]  # type: ignore[arg-type]
    parts = [part for user in whole.users for part in (user.users if user.target is aten.split.Tensor else [user])]
    taken = {columns.taken: part for part in parts if (columns := columns_of(part))}
    if len(parts) != 2 or set(taken) != {range(n // 2), range(n // 2, n)} or not _meet(*parts):
        return False
    if not all(editor.see_same_memory(product.node, part) for part in parts):
        return False
    for span, part in taken.items():
        arguments: list[Any] = list(product.node.args)
        for place, whole_width in enumerate(product.node.args):
            if place != product.place_of_a:
                arguments[place] = editor.add(product.node, aten.slice.Tensor, whole_width, -1, span.start, span.stop)
        half = editor.add(product.node, product.node.target, *arguments)
        half.meta = product.node.meta | {"val": value(half)}
        editor.replace(part, half if rows is None else editor.add(part, aten.reshape.default, half, [*rows, n // 2]))
    return True


def _meet(one: fx.Node, other: fx.Node) -> bool:
    """In a pointwise operation, and nothing else sees their strides."""
    is_hidden = all(pointwise.is_pointwise(user) for part in (one, other) for user in part.users)
    return is_hidden and not _following(one).isdisjoint(_following(other))


def _following(start: fx.Node) -> set[fx.Node]:
    found, waiting = set(), [start]
    while waiting:
        new = {user for user in waiting.pop().users if user not in found and pointwise.is_pointwise(user)}
        found |= new
        waiting += new
    return found

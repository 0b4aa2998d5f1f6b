"""A rotary embedding's cosines and sines. Inductor would compute them again for each head of each layer."""

from collections.abc import Iterator

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from tilewright.operators.compiler import inductor, pointwise
from tilewright.operators.compiler.editor import Editor
from tilewright.operators.compiler.nodes import aten, is_generated, is_tensor, readers, value
from tilewright.operators.compiler.policy import Kind, Policy

LEAST_READS = 2**18  # elements of the largest tensor that a table is broadcast to, below which a launch costs more


def tables_of(graph: fx.Graph) -> Iterator[fx.Node]:
    """Each with the casts and the factors that follow it."""
    for target in (aten.cos.default, aten.sin.default):
        for table in graph.find_nodes(op="call_function", target=target):
            while len(table.users) == 1 and _only_follows(user := next(iter(table.users)), table):
                table = user
            reads = [_elements(user) for user in readers(table) if is_generated(user) and pointwise.is_pointwise(user)]
            if max(reads, default=0) >= max(LEAST_READS, 2 * _elements(table)):
                yield table


def save_tables(joint: fx.Graph, policy: Policy) -> None:
    """For the backward pass, unless the user chooses what is computed again."""
    if inductor.has_memory_budget() or any({"recompute", "memory_budget"} & node.meta.keys() for node in joint.nodes):
        return
    for table in tables_of(joint) if policy.allows(Kind.ROTARY) else ():
        if table.meta.get("partitioner_tag") != "is_backward":
            table.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def store_tables(graph: fx.Graph, editor: Editor) -> None:
    for table in list(tables_of(graph)):
        stored = editor.add(table, inductor.REALIZE, table)
        table.append(stored)
        table.replace_all_uses_with(stored, lambda user, stored=stored: user is not stored)  # type: ignore[misc]


def _only_follows(user: fx.Node, table: fx.Node) -> bool:
    return pointwise.is_pointwise(user) and user.all_input_nodes == [table]


def _elements(node: fx.Node) -> int:
    return (inductor.hint(value(node).numel()) or 0) if is_tensor(node) else 0

"""Hints to the partitioner, which chooses what a forward pass saves for the backward pass."""

from collections.abc import Iterator

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from tilewright.operators.compiler import inductor
from tilewright.operators.compiler.nodes import aten, is_tensor, readers, same, value
from tilewright.operators.compiler.policy import Kind, Policy
from tilewright.operators.compiler.products import Product
from tilewright.operators.compiler.tables import tables_of


def hint_what_to_save(joint: fx.Graph, policy: Policy) -> None:
    """Where the user chooses what is computed again, nothing changes."""
    if inductor.has_memory_budget() or any({"recompute", "memory_budget"} & node.meta.keys() for node in joint.nodes):
        return
    for kind, find in ((Kind.POINTWISE, _residual_sums), (Kind.ROTARY, tables_of)):
        for node in find(joint) if policy.allows(kind) else ():
            if node.meta.get("partitioner_tag") != "is_backward":
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _residual_sums(joint: fx.Graph) -> Iterator[fx.Node]:
    """The partitioner would often save the product and add the residual again, and an epilogue would store both."""
    for node in joint.nodes:
        if Product.of(node) and len(found := list(readers(node))) == 1 and found[0].target is aten.add.Tensor:
            product, operands = value(node), [found[0], *found[0].all_input_nodes]
            if product.itemsize == 2 and all(
                is_tensor(it) and value(it).dtype is product.dtype and same(value(it).numel(), product.numel())
                for it in operands
            ):
                yield found[0]

"""A hint to the partitioner, which chooses what a forward pass saves for the backward pass."""

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from tilewright.operators.compiler import inductor
from tilewright.operators.compiler.nodes import aten, readers, same, value
from tilewright.operators.compiler.products import Product


def save_residual_sums(joint: fx.Graph) -> None:
    """It would often save a product and add the residual again, so that an epilogue would have to store both.

    The sum takes the product's place, and no more memory. Where the user chooses what is recomputed, nothing changes.
    """
    if inductor.has_memory_budget() or any({"recompute", "memory_budget"} & node.meta.keys() for node in joint.nodes):
        return
    for node in joint.nodes:
        if Product.of(node) and len(found := list(readers(node))) == 1 and found[0].target is aten.add.Tensor:
            product, operands = value(node), [value(each) for each in (found[0], *found[0].all_input_nodes)]
            is_alike = all(
                getattr(it, "dtype", None) is product.dtype and same(it.numel(), product.numel()) for it in operands
            )
            if is_alike and product.itemsize == 2 and found[0].meta.get("partitioner_tag") != "is_backward":
                found[0].meta["recompute"] = CheckpointPolicy.MUST_SAVE

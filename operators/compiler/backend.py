"""The entry point that `torch.compile(backend="tilewright")` loads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import fx

from tilewright import kernels, operators
from tilewright.kernels.problem import ALIGNMENT_BYTES
from tilewright.operators import settings
from tilewright.operators.compiler import estimates, inductor
from tilewright.operators.compiler.attention import move_row_masks
from tilewright.operators.compiler.experts import fuse_experts
from tilewright.operators.compiler.grouped_query import share_keys
from tilewright.operators.compiler.loss import fuse_losses
from tilewright.operators.compiler.policy import PREFIX, Kind, Policy
from tilewright.operators.compiler.rewrite import rewrite
from tilewright.operators.compiler.tables import save_tables
from tilewright.operators.tensors import uses_tf32

GraphPass = Callable[[fx.Graph], None]
BEFORE_AUTOGRAD = (fuse_experts, fuse_losses, move_row_masks, share_keys)


class Backend:
    __name__ = inductor.NAME

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        options = options or {}
        patches = inductor.patches_for(mode, {name: it for name, it in options.items() if not name.startswith(PREFIX)})
        policy = _in_force(Policy.from_options(options), patches)
        devices = {each.device for each in example_inputs if isinstance(each, torch.Tensor)}
        cards = sorted(str(estimates.card_for(device)) for device in devices)
        if torch.device("meta") in devices:  # Inductor would take the whole graph for a constant, and leave no product
            patches["joint_graph_constant_folding"] = False
        if _needs_no_padding(example_inputs):
            patches.setdefault("shape_padding", False)
        key = (_version(), repr(policy), *cards, uses_tf32())
        for hook, ours in ((inductor.JOINT_PASS, save_tables), (inductor.LAST_PASS, rewrite)):
            patches[hook] = _Pass(partial(ours, policy=policy), key, inductor.setting(hook, patches))
        for rewrite_calls in BEFORE_AUTOGRAD:
            rewrite_calls(module, policy, _version())
        return inductor.compile_graph(module, example_inputs, patches)

    def reset(self) -> None:
        inductor.reset_cuda_graphs()


def _in_force(policy: Policy, patches: Mapping[str, Any]) -> Policy:
    """Fusions change where results are rounded, and which are made depends on M."""
    options = settings.current()
    keeps_bits = options.batch_invariant or inductor.setting("emulate_precision_casts", patches)
    return replace(policy, skip=tuple(Kind) if keeps_bits else policy.skip, every_product=not options.may_fall_back)


def _needs_no_padding(inputs: Sequence[Any]) -> bool:
    """Our kernels take any M. Inductor may pad it for cuBLAS's sake, and no fusion reaches across that."""
    weights = [each for each in inputs if isinstance(each, torch.nn.Parameter) and each.dim() == 2]
    return bool(weights) and all(map(_is_aligned_for_hopper, weights))


def _is_aligned_for_hopper(weight: torch.Tensor) -> bool:
    gpu = estimates.card_for(weight.device)
    is_narrow = weight.itemsize == 2 or (not weight.is_meta and torch.is_autocast_enabled(weight.device.type))
    is_aligned = all(2 * extent % ALIGNMENT_BYTES == 0 for extent in weight.shape)
    return gpu is not None and gpu.is_hopper and is_narrow and is_aligned


class _Pass(inductor.CustomGraphPass):
    """The user's own passes run first, on the graph that they expect."""

    def __init__(self, ours: GraphPass, key: tuple[Any, ...], users: Any) -> None:
        self._ours, self._key = ours, key
        self._users = list(users) if isinstance(users, list | tuple) else [users] if users else []

    def __call__(self, graph: fx.Graph) -> None:
        for each in (*self._users, self._ours):
            each(graph)

    def uuid(self) -> Any:
        """Inductor's caches are keyed on it. None turns them off."""
        theirs = [each.uuid() if isinstance(each, inductor.CustomGraphPass) else None for each in self._users]
        return (*self._key, *theirs) if all(theirs) else None


@cache
def _version() -> str:
    """Of the rewrite, and of the rules and the cost model that it asks."""
    folders = [Path(package.__path__[0]) for package in (kernels, operators)]
    files = sorted(str(file) for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".json"))
    return inductor.get_hash_for_files(tuple(files)).hex()


backend = Backend()

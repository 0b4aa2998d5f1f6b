"""The entry point that `torch.compile(backend="tilewright")` loads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import fx

from tilewright import kernels, operators
from tilewright.operators import settings
from tilewright.operators.compiler import estimates, inductor
from tilewright.operators.compiler.policy import PREFIX, Kind, Policy
from tilewright.operators.compiler.rewrite import rewrite
from tilewright.operators.tensors import uses_tf32


class Backend:
    __name__ = "tilewright"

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
        patches[inductor.LAST_PASS] = _Pass(policy, cards, inductor.setting(inductor.LAST_PASS, patches))
        return inductor.compile_graph(module, example_inputs, patches)

    def reset(self) -> None:
        inductor.reset_cuda_graphs()


def _in_force(policy: Policy, patches: Mapping[str, Any]) -> Policy:
    """Fusions change where results are rounded, and which are made depends on M."""
    options = settings.current()
    keeps_bits = options.batch_invariant or inductor.setting("emulate_precision_casts", patches)
    return replace(policy, skip=tuple(Kind) if keeps_bits else policy.skip, every_product=not options.may_fall_back)


class _Pass(inductor.CustomGraphPass):
    """The user's own passes run first, on the graph that they expect."""

    def __init__(self, policy: Policy, cards: list[str], users: Any) -> None:
        self._policy, self._cards = policy, cards
        self._users = list(users) if isinstance(users, list | tuple) else [users] if users else []

    def __call__(self, graph: fx.Graph) -> None:
        for each in self._users:
            each(graph)
        rewrite(graph, self._policy)

    def uuid(self) -> Any:
        """Inductor's caches are keyed on it. None turns them off."""
        theirs = [each.uuid() if isinstance(each, inductor.CustomGraphPass) else None for each in self._users]
        return (_version(), repr(self._policy), *self._cards, uses_tf32(), *theirs) if all(theirs) else None


@cache
def _version() -> str:
    """Of the rewrite, and of the rules and the cost model that it asks."""
    folders = [Path(package.__path__[0]) for package in (kernels, operators)]
    files = sorted(str(file) for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".json"))
    return inductor.get_hash_for_files(tuple(files)).hex()


backend = Backend()

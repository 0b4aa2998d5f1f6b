"""Dispatch as the kernel of one of torch's operators."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch

from tilewright.kernels.arguments.gemm_args import GemmArgs
from tilewright.kernels.arguments.keywords import bind, split_keywords
from tilewright.kernels.errors import ArgumentError
from tilewright.operators import aten, settings
from tilewright.operators.launch_cache import find, remember
from tilewright.operators.native.library import Library
from tilewright.operators.substitute import REFUSED, Substitute, leave_to_torch, substitute
from tilewright.operators.tensors import PLAIN_TYPES
from tilewright.operators.torch_internals import (
    argument_names,
    is_python_subclass,
    never_compiled,
    plain_view,
    tree_map,
)

_FACTORS = ("alpha", "beta")  # the only numbers that may change without a new launch


def takes_lists(operator: Any) -> bool:
    return operator.overloadpacket.__name__.endswith("_v2")


def make_kernel(
    operator: Any, key: str, native: Library | None, after: Callable[[], None] | None
) -> Callable[..., Any]:
    """It tells `native` what to repeat for later calls of a kind. It must be made before it hides torch's kernel."""
    torchs, arguments = torch.library.get_kernel(operator, key).call_boxed, argument_names(operator)
    names, has_lists, label = aten.keyword_names(arguments), takes_lists(operator), str(operator)

    @never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if has_lists:
            kind: Any = (label, *[len(each) if type(each) is list else -1 for each in args], *kwargs)
            values = tuple([item for each in (*args, *kwargs.values()) for item in _items(each)])
        elif kwargs:
            kind, values = (label, len(args), *kwargs), (*args, *kwargs.values())
        else:  # the dispatcher leaves out the last arguments if they have their defaults
            kind, values = (label, len(args)), args
        if not (found := cast(Substitute, find(kind, values))):
            if any(map(is_python_subclass, values)):
                return on_plain_views(keys, args, kwargs)
            found = _prepare(operator.overloadpacket.__name__, kind, dict(zip(names, args, strict=False)) | kwargs)
        try:
            ours = found.launch(*values)
        except ArgumentError:  # `out` overlaps an operand
            ours = None
        result = torchs(keys, *args, **kwargs) if ours is None else ours
        if native and not has_lists and settings.current().fast_launch:
            if ours is None:
                native.repeat_torchs(None if found.is_ours else found.tally)
            elif found.tally and found.binding:
                native.repeat(found.tally, found.binding, [*range(len(args)), *map(arguments.index, kwargs)])
        elif after:
            after()
        return result

    def on_plain_views(keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Down here such a subclass has had its say, and the native launch cache cannot tell it from a tensor."""
        views, named = tree_map(lambda it: plain_view(it) if is_python_subclass(it) else it, (args, kwargs))
        result = kernel(keys, *views, **named)
        if "out" in kwargs:
            if named["out"].shape != kwargs["out"].shape:  # torch resized the view alone
                return torchs(keys, *args, **kwargs)
            return kwargs["out"]
        return args[0] if result is views[0] else result

    return kernel


def _items(argument: Any) -> list[Any]:
    return argument if type(argument) is list else [argument]


def _prepare(operator: str, kind: Any, given: dict[str, Any]) -> Substitute:
    names = [name for name, argument in given.items() for _ in _items(argument)]
    values = tuple(item for argument in given.values() for item in _items(argument))
    constants = [
        place for place, name in enumerate(names) if name not in _FACTORS and not torch.is_tensor(values[place])
    ]
    plain = all(
        type(value) in PLAIN_TYPES and not any(getattr(value, "names", ())) for value in filter(torch.is_tensor, values)
    )
    if not plain or (keywords := aten.keywords(operator, given)) is None:
        return remember(kind, values, leave_to_torch(f"No kernel takes this call of aten::{operator}."), constants)

    # A bias may have come as c, and an operator that works in place writes to c.
    call_key = split_keywords(**keywords)[0]
    places = [names.index(name if given.get(name) is not None else "c") for name in call_key.names]

    def describe(values: tuple[Any, ...]) -> GemmArgs:
        args = bind(call_key, tuple(values[place] for place in places))
        return replace(args, sources=tuple(places[source] for source in args.sources))

    found = substitute(values, describe, "out" in given)
    return found if found is REFUSED else remember(kind, values, found, constants)

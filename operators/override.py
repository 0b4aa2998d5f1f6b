"""`enable`: our dispatch as the GPU kernel of torch's own products, below autograd, autocast and every mode."""

import threading
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch

from tilewright.kernels.arguments.gemm_args import GemmArgs
from tilewright.kernels.arguments.keywords import bind, split_keywords
from tilewright.kernels.errors import ArgumentError
from tilewright.operators import aten, devices
from tilewright.operators.launch_cache import Launch, find, remember
from tilewright.operators.substitute import leave_to_torch, substitute
from tilewright.operators.tensors import PLAIN_TYPES
from tilewright.operators.torch_internals import argument_names, has_kernel, never_compiled, unregister

_FACTORS = ("alpha", "beta")  # the only numbers that may change without a new launch

_switches: set["Switch"] = set()  # those not yet undone
_libraries: list[torch.library.Library] = []  # one, while there is a switch
_changing = threading.Lock()


class Switch:
    """What `enable` returns. torch has its kernels back once every switch is undone, as leaving a `with` block does."""

    def undo(self) -> None:
        with _changing:
            _switches.discard(self)
            if _libraries and not _switches:
                unregister(_libraries.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<Tilewright {'enabled' if self in _switches else 'undone'}>"


def enable() -> Switch:
    """Gives each of the process's matrix products on a GPU to dispatch, which runs our kernel or torch's own."""
    with _changing:
        if not _libraries:
            _libraries.append(_override_all(devices.DISPATCH_KEY))
        _switches.add(switch := Switch())
    return switch


def _override_all(key: str) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, overloads in aten.OVERLOADS.items():
            for operator in (getattr(getattr(torch.ops.aten, name), overload) for overload in overloads):
                if has_kernel(operator, key):  # a CPU build has none
                    kernel = _kernel(name, operator, torch.library.get_kernel(operator, key).call_boxed)
                    library.impl(operator, kernel, key, with_keyset=True, allow_override=True)
    return library


def _kernel(name: str, operator: Any, torchs: Callable[..., Any]) -> Callable[..., Any]:
    names, takes_lists, label = aten.keyword_names(argument_names(operator)), name.endswith("_v2"), str(operator)

    @never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if takes_lists:
            kind: Any = (label, *[len(each) if type(each) is list else -1 for each in args], *kwargs)
            values = tuple([item for each in (*args, *kwargs.values()) for item in _items(each)])
        elif kwargs:
            kind, values = (label, len(args), *kwargs), (*args, *kwargs.values())
        else:  # the dispatcher leaves out the last arguments if they have their defaults
            kind, values = (label, len(args)), args
        launch = find(kind, values) or _prepare(name, kind, dict(zip(names, args, strict=False)) | kwargs)
        try:
            result = launch(*values)
        except ArgumentError:  # `out` overlaps an operand
            result = None
        return torchs(keys, *args, **kwargs) if result is None else result

    return kernel


def _items(argument: Any) -> list[Any]:
    return argument if type(argument) is list else [argument]


def _prepare(operator: str, kind: Any, given: dict[str, Any]) -> Launch:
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
        return args._replace(sources=tuple(places[source] for source in args.sources))

    return remember(kind, values, substitute(values, describe), constants)

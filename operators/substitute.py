"""Our kernel in place of one of torch's own calls, or nothing: what `enable` and `patch` share.

A substitute takes a launch's values, and returns None where torch should run. So torch raises its own errors.
"""

from dataclasses import dataclass, replace
from typing import Any

from tilewright.kernels.errors import ArgumentError, ArgumentTypeError, ShapeError, UnsupportedError
from tilewright.operators import counters, dispatch, prepare, settings
from tilewright.operators.call import why_not_ours
from tilewright.operators.counters import Tally
from tilewright.operators.launch_cache import Launch
from tilewright.operators.prepare import Binding
from tilewright.operators.torch_internals import split_k_switch


@dataclass(frozen=True, slots=True)
class Substitute:
    launch: Launch
    tally: Tally | None = None  # where it counts its calls
    is_ours: bool = False
    binding: Binding | None = None

    def __call__(self, *values: Any) -> Any:
        return self.launch(*values)


def substitute(values: tuple[Any, ...], describe: prepare.Describe, has_out: bool = False) -> Substitute:
    try:
        args = describe(values)
        if reason := why_not_ours(args):
            return leave_to_torch(reason)
        prepared = prepare.prepare(args, values, describe, native=True)
    except UnsupportedError:
        raise  # the options forbid torch
    except (ArgumentError, ArgumentTypeError) as error:
        # torch takes an `out` of another shape, and resizes it.
        return leave_to_torch(str(error)) if has_out and isinstance(error, ShapeError) else REFUSED
    choice, launch = prepared.choice, prepared.launch
    if choice is None:
        return Substitute(_nothing)
    if choice.config is None:
        return _counted(choice)
    ours = Substitute(launch, counters.tally_for(choice), True, prepared.binding)
    if choice.config.splits_k and settings.current().may_fall_back and (switch := split_k_switch(args.a.dtype)):
        return replace(ours, launch=lambda *values: launch(*values) if switch()[1] else None)
    return ours


def leave_to_torch(reason: str) -> Substitute:
    """It raises `UnsupportedError` if the options forbid torch."""
    return _counted(dispatch.fallback(reason, settings.current()))


def _counted(choice: dispatch.Choice) -> Substitute:
    tally = counters.tally_for(choice)

    def count(*values: Any) -> None:
        tally.calls += 1

    return Substitute(count, tally)


def _nothing(*values: Any) -> None:
    """For a call that is wrong, or whose result is empty."""


REFUSED = Substitute(_nothing)  # the cause may be an address, so it says nothing of later calls

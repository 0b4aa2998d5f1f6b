"""Prepared launches, found by everything about a call but its addresses. Every call pays for every step of `find`."""

from collections import deque
from collections.abc import Callable, Hashable
from operator import call
from threading import Lock
from typing import Any, NamedTuple

from torch import Tensor, float32, is_grad_enabled
from torch._C._dynamo.guards import TensorGuards
from torch.nn import Parameter

from tilewright.kernels.problem import ALIGNMENT_BYTES
from tilewright.operators.form import Form, uses_tf32
from tilewright.operators.settings import current, in_force, thread

MOST_LAUNCHES = 4096  # the oldest make way for new ones
PLAIN_TYPES = frozenset({Tensor, Parameter})

Check = Callable[[Any], bool]


class _Entry(NamedTuple):
    fits_a: Check
    fits_b: Check
    a_misalignment: int
    b_misalignment: int
    fits_rest: tuple[Check, ...]
    launch: Callable[..., Any]


_entries: dict[Hashable, tuple[_Entry, ...]] = {}  # oldest first, under a key that is quick to make but not exact
_keys_by_age: deque[Hashable] = deque()
_writing = Lock()


def find(form: Form, a: Any, b: Any, rest: tuple[Any, ...]) -> Callable[..., Any] | None:
    if type(a) in PLAIN_TYPES and type(b) in PLAIN_TYPES:
        key = (form, in_force[thread.overrides], is_grad_enabled(), a.numel(), b.numel())
        for fits_a, fits_b, a_misalignment, b_misalignment, fits_rest, launch in _entries.get(key, ()):
            if (
                fits_a(a)
                and fits_b(b)
                and a.data_ptr() % ALIGNMENT_BYTES == a_misalignment
                and b.data_ptr() % ALIGNMENT_BYTES == b_misalignment
                and (not rest or all(map(call, fits_rest, rest)))
            ):
                return launch
    return None


def remember(form: Form, values: tuple[Any, ...], launch: Callable[..., Any]) -> None:
    (a, b, *rest), options = values, current()
    if not options.fast_launch or not all(type(value) in PLAIN_TYPES or _is_real_number(value) for value in values):
        return
    fits_a = _with_this_precision(_like(a)) if a.dtype is float32 else _like(a)
    fits_rest = tuple(_aligned_like(value) if isinstance(value, Tensor) else _is_real_number for value in rest)
    entry = _Entry(fits_a, _like(b), a.data_ptr() % ALIGNMENT_BYTES, b.data_ptr() % ALIGNMENT_BYTES, fits_rest, launch)
    key = (form, options, is_grad_enabled(), a.numel(), b.numel())
    with _writing:
        _entries[key] = (*_entries.get(key, ()), entry)
        _keys_by_age.append(key)
        if len(_keys_by_age) > MOST_LAUNCHES:
            oldest = _keys_by_age.popleft()
            _entries[oldest] = _entries[oldest][1:]
            if not _entries[oldest]:
                del _entries[oldest]


def forget() -> None:
    with _writing:
        _entries.clear()
        _keys_by_age.clear()


def _like(tensor: Tensor) -> Check:
    """torch.compile's own check of type, dispatch keys, dtype, device, requires_grad, shape and strides."""
    extents = {"dynamic_dims_sizes": [list(tensor.shape)], "dynamic_dims_strides": [list(tensor.stride())]}
    return TensorGuards(tensor, **extents).check  # type: ignore[arg-type, call-arg]


def _aligned_like(tensor: Tensor) -> Check:
    fits, misalignment = _like(tensor), tensor.data_ptr() % ALIGNMENT_BYTES
    return lambda value: fits(value) and value.data_ptr() % ALIGNMENT_BYTES == misalignment


def _with_this_precision(fits: Check) -> Check:
    tf32 = uses_tf32()
    return lambda value: fits(value) and uses_tf32() == tf32


def _is_real_number(value: Any) -> bool:
    return isinstance(value, (int, float))

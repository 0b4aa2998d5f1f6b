"""The direct path, for plain tensors that need no gradients. Every microsecond here is paid by every call."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, float32, is_grad_enabled
from torch.nn import Parameter

from tilewright.operators import memo
from tilewright.operators.form import Form, named, uses_tf32
from tilewright.operators.launching import Result, prepare
from tilewright.operators.settings import current, in_force, thread

PLAIN_TYPES = frozenset({Tensor, Parameter})
_NUMBER_TYPES = frozenset({int, float})


def key_for(form: Form, a: Any, b: Any, rest: tuple[Any, ...]) -> Hashable:
    """All that a prepared launch depends on, or None if these values cannot take the direct path."""
    if type(a) not in PLAIN_TYPES or type(b) not in PLAIN_TYPES:
        return None
    if ((a.requires_grad or b.requires_grad) and is_grad_enabled()) or a.is_neg() or b.is_neg():
        return None
    try:
        dtype = a.dtype
        key: tuple[Any, ...] = (
            form, in_force[thread.overrides], dtype is float32 and uses_tf32(),
            a.shape, a.stride(), dtype, a.device, a.data_ptr() & 15,
            b.shape, b.stride(), b.dtype, b.device, b.data_ptr() & 15,
        )  # fmt: skip
        for value in rest:
            if type(value) in PLAIN_TYPES:
                if (value.requires_grad and is_grad_enabled()) or value.is_neg():
                    return None
                key += (value.shape, value.stride(), value.dtype, value.device, value.data_ptr() & 15)
            elif type(value) not in _NUMBER_TYPES:
                return None
    except RuntimeError:  # sparse and nested tensors lack some of these
        return None
    return key


def run(form: Form, a: Tensor, b: Tensor, *rest: Any) -> Result:
    key = key_for(form, a, b, rest)
    launch = memo.launches.get(key)
    if launch is None:
        options = current()
        launch = prepare(form, named(form, (a, b, *rest)), options)
        if options.fast_launch and key is not None:
            memo.remember(key, launch)
    return launch(a, b, *rest)

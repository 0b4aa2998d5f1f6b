"""Which way a call takes: straight to a launch, through autograd, through the custom op, or through torch's own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from tilewright.kernels.arguments.gemm_args import GemmArgs
from tilewright.kernels.arguments.keywords import B_NAMES, CallKey
from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.operands import Role
from tilewright.operators import autograd, counters, custom_op, fallback, prepare, settings
from tilewright.operators.launch_cache import Launch, find, remember
from tilewright.operators.overlap import check_outputs
from tilewright.operators.tensors import (
    OPERAND_DTYPES,
    PLAIN_TYPES,
    check,
    converted,
    describe,
    needs_gradients,
)
from tilewright.operators.torch_internals import (
    TRACED_TYPES,
    is_autocast_on,
    is_differentiating_otherwise,
    is_intercepted,
    outside_autocast,
)

_OUR_TYPES = (*PLAIN_TYPES, *TRACED_TYPES)
AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class WeightType(NamedTuple):
    """How a subclass that the custom op takes as B is multiplied outside it."""

    run: Callable[[CallKey, tuple[Any, ...]], Any]  # it gives None where the call needs the custom op
    as_launched: Callable[[GemmArgs], GemmArgs]  # with plain operands, which pose the same problem


WEIGHT_TYPES: dict[type, WeightType] = {}


def run(call_key: CallKey, values: tuple[Any, ...]) -> Any:
    if is_intercepted():
        values = autocast(call_key, converted(call_key, values))
        return _run_seen(_described(call_key, values), values)
    if is_autocast_on():
        values = autocast(call_key, converted(call_key, values))
        with outside_autocast():  # torch as the fallback must not cast again
            return run(call_key, values)
    launch = find(call_key, values)
    return launch(*values) if launch else _run_first(call_key, values)


def autocast(call_key: CallKey, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """The factors in autocast's dtype, where it is on. As in torch, a call with `out` is left alone."""
    device_type = values[0].device.type
    if "out" in call_key.names or device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return values
    dtype, count = torch.get_autocast_dtype(device_type), 1 + len([name for name in call_key.names if name in B_NAMES])
    return (*[each.to(dtype) if each.dtype in AUTOCAST_DTYPES else each for each in values[:count]], *values[count:])


def why_not_ours(args: GemmArgs) -> str | None:
    """Why only torch's own operators know what to do with this call."""
    for place, tensor in args.tensors().items():
        if type(tensor) not in _OUR_TYPES and not (args.roles[place] is Role.B and type(tensor) in WEIGHT_TYPES):
            return f"{args.label(place)} is a {type(tensor).__name__}, and kernels take only plain tensors."
        if tensor.layout is not torch.strided or tensor.is_nested:
            return f"{args.label(place)} is sparse or nested, and kernels take only dense tensors."
        if not is_dynamo_compiling() and tensor.is_neg():
            return f"{args.label(place)} is a negated view."
    if args.a.dtype not in OPERAND_DTYPES:
        return f"No kernel multiplies {args.a.dtype}."
    if torch.jit.is_tracing():
        return "TorchScript cannot record our operator."
    if is_differentiating_otherwise():
        return "Forward-mode differentiation and the gradient transforms of torch.func need torch's own operators."
    return None


def _described(call_key: CallKey, values: tuple[Any, ...]) -> GemmArgs:
    args = describe(call_key, values)
    if Role.OUT in args.roles and needs_gradients(args):
        raise ArgumentError("Expected no out where gradients are needed, but got one. Leave it out, or use no_grad.")
    return args


def _run_first(call_key: CallKey, given: tuple[Any, ...]) -> Any:
    if (own := WEIGHT_TYPES.get(type(given[1]))) and (result := own.run(call_key, given)) is not None:
        return result
    values = converted(call_key, given)
    if any(value is not original for value, original in zip(values, given, strict=True)):
        return run(call_key, values)
    args = _described(call_key, values)
    if why_not_ours(args) or any(isinstance(tensor, (*TRACED_TYPES, *WEIGHT_TYPES)) for tensor in values):
        return _run_seen(args, values)
    if needs_gradients(args):
        launch = with_gradients(call_key, args, values)
    else:
        launch = prepare.prepare(args, values, partial(describe, call_key)).launch
    result = launch(*values)
    remember(call_key, values, launch)
    return result


def with_gradients(call_key: CallKey, args: GemmArgs, values: tuple[Any, ...]) -> Launch:
    get, kind = prepare.operand_getter(args, values, partial(describe, call_key)), replace(args, values=())
    apply = partial(autograd.Product.apply, args.with_values(()), run)
    if kind.squeezed or kind.transposed or kind.returns_tuple:
        return lambda *values: kind.present(apply(*get(values)), values)
    return lambda *values: apply(*get(values))[0]


def _run_seen(args: GemmArgs, values: tuple[Any, ...]) -> Any:
    """Through operators that torch's dispatcher knows, so that subclasses, modes and compilers see the call."""
    if reason := why_not_ours(args):
        outputs = _through_torch(args, reason)
    else:
        outputs = fallback.deliver(custom_op.call(args), args)
    return args.present(outputs, values)


def _through_torch(args: GemmArgs, reason: str) -> Any:
    if not is_dynamo_compiling():
        counters.tally_for(prepare.without_kernel(reason, args, settings.current())).calls += 1
        tensors = args.tensors().values()
        if not any(tensor.is_nested for tensor in tensors):
            check(args)
        if not is_intercepted() and all(type(each) in PLAIN_TYPES and each.layout is torch.strided for each in tensors):
            check_outputs(args)
    return fallback.deliver(fallback.run(args), args)

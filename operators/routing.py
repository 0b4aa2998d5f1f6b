"""Which way a call takes: straight to a launch, through the registered operator, or through torch's own operators."""

from functools import partial
from itertools import compress
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tilewright.kernels.errors import ArgumentError, ArgumentTypeError, ShapeError
from tilewright.kernels.operands import B_SLOTS, OUT_SLOTS
from tilewright.kernels.posing.terms import INPUT, Operands
from tilewright.operators import baseline, counting, launching, registered, saving, settings
from tilewright.operators.form import DTYPES, OPERAND_DTYPES, Form, check, named, result_dtype, tensors_of
from tilewright.operators.launching import Result, deliver, without_kernel
from tilewright.operators.memo import PLAIN_TYPES, find, remember
from tilewright.operators.overlap import check_outputs

_OUR_TYPES = (*PLAIN_TYPES, FakeTensor, FunctionalTensor)
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def multiply(form: Form, a: Any, b: Any, *rest: Any) -> Result:
    if _is_intercepted():
        return _route(form, autocast(form, _with_tensors(a, b, rest)))
    if _is_any_autocast_enabled():
        values = autocast(form, _with_tensors(a, b, rest))
        with registered.outside_autocast():
            launch = find(form, values[0], values[1], values[2:])
            return launch(*values) if launch else _route(form, values)
    launch = find(form, a, b, rest)
    return launch(a, b, *rest) if launch else _route(form, _with_tensors(a, b, rest))


def _with_tensors(a: Any, b: Any, rest: tuple[Any, ...]) -> tuple[Any, ...]:
    return (as_tensor(a, "a"), as_tensor(b, "b"), *rest)


def _is_intercepted() -> bool:
    return bool(
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def as_tensor(given: Any, name: str, expected: str = "a tensor") -> torch.Tensor:
    if isinstance(given, torch.Tensor):
        return given
    if not hasattr(given, "__dlpack__"):
        raise ArgumentTypeError(f"Expected {name} to be {expected} or a DLPack array, but got {type(given).__name__}.")
    if any(stride < 0 for stride in getattr(given, "strides", ())):  # torch would abort the process
        if name in OUT_SLOTS:
            raise ArgumentError(f"Expected {name} to have no negative stride, but got the strides {given.strides}.")
        given = given.copy()
    return torch.from_dlpack(given)


def autocast(form: Form, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """The factors in autocast's dtype, where it is on. As in torch, a call with `out` is left alone."""
    device_type = values[0].device.type
    if "out" in form.names or device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return values
    dtype, count = torch.get_autocast_dtype(device_type), 3 if "b_up" in form.names else 2
    return (*[each.to(dtype) if each.dtype in _AUTOCAST_DTYPES else each for each in values[:count]], *values[count:])


def _route(form: Form, values: tuple[Any, ...]) -> Result:
    given = named(form, values)
    operands, lacking = normalised(given)
    if "out" in operands and _needs_gradients(operands):
        raise ArgumentError("Expected no out where gradients are needed, but got one. Leave it out, or use no_grad.")
    changed = any(operands[name] is not value for name, value in given.items())
    plain = Form(form.names, form.formula, False, form.fast_accum, form.out_dtype, form.config)
    if reason := why_not_ours(operands):
        result = _through_torch(plain, operands, reason)
    elif _is_intercepted() or not _all_real(operands):
        result = deliver(registered.call(plain, operands), operands)
    else:
        run = _run_differentiably if _needs_gradients(operands) else launching.run
        result = run(plain, tuple(operands.values())) if changed else run(form, values)
    if "out" in given:
        return tuple([given[slot] for slot in OUT_SLOTS]) if "out2" in given else given["out"]
    if not lacking:
        return result
    return tuple([out.squeeze(lacking) for out in result]) if isinstance(result, tuple) else result.squeeze(lacking)


def _run_differentiably(form: Form, values: tuple[Any, ...]) -> Result:
    launch = partial(_Product.apply, form)
    result = launch(*values)
    if not find(form, values[0], values[1], values[2:]):
        remember(form, values, launch)
    return result


class _Product(torch.autograd.Function):
    """Eager autograd, in a small part of the host time that the registered operator's takes."""

    @staticmethod
    def forward(ctx: Any, form: Form, *values: Any) -> Result:
        result = launching.run(form, values)
        ctx.options = settings.current().as_overrides
        saving.save(ctx, form, values)
        # torch as the fallback may return a view, which autograd would forbid changing in place.
        return tuple(out.detach() for out in result) if isinstance(result, tuple) else result.detach()

    @staticmethod
    def backward(ctx: Any, *of_outputs: torch.Tensor) -> tuple[Any, ...]:
        wanted = list(compress(ctx.form.names, ctx.needs_input_grad[1:]))
        with settings.overriding(ctx.options), registered.outside_autocast():
            found = saving.backward(ctx, of_outputs, wanted, lambda form, given: [multiply(form, *given.values())])
        return None, *map(found.get, ctx.form.names)


def normalised(given: Operands) -> tuple[dict[str, Any], tuple[int, ...]]:
    """The operands as kernels take them, and the axes that the result lacks because a or b is a vector."""
    a, b, operands = given["a"], given["b"], dict(given)
    if a.dim() == 0 or b.dim() == 0:
        raise ShapeError(f"Expected a and b to have a dimension or more, but got {a.dim()} and {b.dim()}.")
    lacking = () if "offsets" in given else (-2,) * (a.dim() == 1) + (-1,) * (b.dim() == 1)
    for name, tensor in tensors_of(given).items():
        follows_result = name in OUT_SLOTS or name.startswith(INPUT)
        if -1 in lacking and (follows_result or name in B_SLOTS):
            tensor = tensor.unsqueeze(-1)
        if -2 in lacking and (name == "a" or (follows_result and tensor.dim() > 0)):
            tensor = tensor.unsqueeze(-2)
        if name.startswith(INPUT) and a.dtype in OPERAND_DTYPES and not (tensor.dtype in DTYPES or tensor.is_complex()):
            tensor = tensor.to(torch.float64 if a.dtype is torch.float64 else torch.float32)  # a mask, say
        operands[name] = tensor.contiguous() if name == "offsets" else tensor
    return operands, lacking


def why_not_ours(operands: Operands) -> str | None:
    """Why only torch's own operators know what to do with this call."""
    for name, tensor in tensors_of(operands).items():
        if type(tensor) not in _OUR_TYPES:
            return f"{name} is a {type(tensor).__name__}, and kernels take only plain tensors."
        if tensor.layout is not torch.strided or tensor.is_nested:
            return f"{name} is sparse or nested, and kernels take only dense tensors."
        if not is_dynamo_compiling() and tensor.is_neg():
            return f"{name} is a negated view."
    if operands["a"].dtype not in OPERAND_DTYPES:
        return f"No kernel multiplies {operands['a'].dtype}."
    if torch.jit.is_tracing():
        return "TorchScript cannot record our operator."
    if _is_differentiating_otherwise():
        return "Forward-mode differentiation and the gradient transforms of torch.func need torch's own operators."
    return None


def _is_differentiating_otherwise() -> bool:
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    vmap = torch._C._functorch.TransformType.Vmap
    return forward_ad._current_level >= 0 or any(transform.key() != vmap for transform in transforms)


_is_differentiating_otherwise._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _needs_gradients(operands: Operands) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_of(operands).values())


def _all_real(operands: Operands) -> bool:
    return not any(isinstance(tensor, FakeTensor | FunctionalTensor) for tensor in tensors_of(operands).values())


def _has_addresses(tensor: torch.Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided


def _through_torch(form: Form, operands: Operands, reason: str) -> Result:
    if not is_dynamo_compiling():
        counting.tally_for(without_kernel(reason, form, settings.current())).calls += 1
        tensors = tensors_of(operands).values()
        if not any(tensor.is_nested for tensor in tensors):
            check(form, operands)
        if "out" in operands and not _is_intercepted() and all(map(_has_addresses, tensors)):
            check_outputs(operands)
    return deliver(list(baseline.run(form.formula, operands, result_dtype(form, operands), form.fast_accum)), operands)

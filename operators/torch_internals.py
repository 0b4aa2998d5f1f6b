"""Every private name of torch that the package uses, so that a new release of torch is checked in one place."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import _C
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._dynamo import eval_frame, guards
from torch._library.utils import get_layout_constraint_tag
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch, _pytree
from torch.utils._device import DeviceContext
from wrapt import when_imported

F = TypeVar("F", bound=Callable[..., Any])

TRACED_TYPES = (FakeTensor, FunctionalTensor)  # what stands for a plain tensor while torch traces

tree_map_only = _pytree.tree_map_only
TorchDispatchMode = _python_dispatch.TorchDispatchMode
tree_map = _pytree.tree_map

is_autocast_on = _C._is_any_autocast_enabled
has_function_mode = _C._is_torch_function_mode_enabled
without_function_modes = _C.DisableTorchFunction
keeps_graph = _C._autograd._get_current_graph_task_keep_graph  # in a backward pass: its `retain_graph`
without_subclass_functions = _C.DisableTorchFunctionSubclass
make_wrapper = torch.Tensor._make_wrapper_subclass
mark_changed = _C._increment_version  # takes a list of tensors

own_linear, own_addmm = _C._nn.linear, _C._VariableFunctions.addmm  # a program may replace the public names
scaled_mm, int_mm, grouped_mm = torch._scaled_mm, torch._int_mm, torch._grouped_mm


def constant_when_compiled(function: F) -> F:
    """What `torch.compiler.assume_constant_result` does, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: F) -> F:
    """What `torch.compiler.disable` does, without importing the compiler or costing a call anything."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def is_intercepted() -> bool:
    """Whether a compiler, a tracer, a transform or a dispatch mode has to see each operator."""
    return bool(
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


@constant_when_compiled
def is_differentiating_otherwise() -> bool:
    """By forward mode, or by a gradient transform of `torch.func`."""
    transforms = _C._functorch.get_interpreter_stack() or ()
    return forward_ad._current_level >= 0 or any(each.key() != _C._functorch.TransformType.Vmap for each in transforms)


@constant_when_compiled
def is_transformed() -> bool:
    """By forward mode, by any transform of `torch.func`, or by TorchScript's tracer."""
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active() or _is_tracing()


@constant_when_compiled
def is_exporting() -> bool:
    """Dynamo takes `torch.compiler.is_exporting()` to be true under torch.compile too."""
    return torch.compiler._is_exporting_flag


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def function_modes_only_set_the_device() -> bool:
    return all(type(mode) is DeviceContext for mode in torch.overrides._get_current_function_mode_stack())


def outside_autocast() -> AbstractContextManager[Any]:
    return _C._DisableAutocast() if is_autocast_on() else nullcontext()


def is_python_subclass(value: Any) -> bool:
    """Whether it is of a subclass that torch's dispatcher takes for a plain tensor."""
    is_subclass = isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, torch.nn.Parameter)
    return is_subclass and not _C._dispatch_keys(value).has(torch.DispatchKey.Python)


def plain_view(tensor: torch.Tensor) -> torch.Tensor:
    with _C.DisableTorchFunction():
        return torch.Tensor._make_subclass(torch.Tensor, tensor)


def tensor_guard(*tensors: torch.Tensor) -> Callable[..., bool]:
    """torch.compile's own check of type, dispatch keys, dtype, device, requires_grad, shape and strides.

    It fails if one tensor is passed twice.
    """
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[arg-type]


def matmul_precision() -> str:
    return _C._get_fp32_precision_getter("cuda", "matmul")


def split_k_switch(dtype: torch.dtype) -> Callable[[], tuple[bool, bool]] | None:
    """The getter of `allow_*_reduced_precision_reduction`, whose second value allows cuBLAS to split K."""
    getters: dict[torch.dtype, Any] = {
        torch.bfloat16: _C._get_cublas_allow_bf16_reduced_precision_reduction,
        torch.float16: _C._get_cublas_allow_fp16_reduced_precision_reduction,
    }
    return getters.get(dtype)


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


# The private getter builds no Stream object, and CPU builds lack it.
raw_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", _public_stream)


def cuda_allocator(
    index: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Callable[[], torch.Tensor]:
    """Inductor's way to allocate on the current device skips the dispatcher, which is a fifth of a call's host time."""
    here = partial(guards._empty_strided_cuda, shape, strides, dtype)  # type: ignore[attr-defined]
    if torch.cuda.device_count() == 1:
        return here
    anywhere, current = partial(torch.empty_strided, shape, strides, dtype=dtype, device=index), _C._cuda_getDevice
    return lambda: here() if current() == index else anywhere()


def announce_to_inductor(operator: Any) -> None:
    """As Inductor would on first meeting it. torch 2.10 and 2.11 then also format a log line of all that leads to its
    operands, which takes exponential time in a deep graph.
    """

    @when_imported("torch._inductor.lowering")
    def announce(lowering: ModuleType) -> None:
        lowering.make_fallback(operator, lowering.tag_to_layout_constraint(get_layout_constraint_tag(operator)))


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def all_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """In the schema's order, with its defaults."""
    return [*args, *(kwargs.get(each.name, each.default_value) for each in operator._schema.arguments[len(args) :])]


def schema_text(operator: Any) -> str:
    return str(operator._schema)


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that the operator changes, those in lists too."""
    given = zip(operator._schema.arguments, all_arguments(operator, args, kwargs), strict=True)
    return _pytree.tree_leaves([value for each, value in given if each.alias_info and each.alias_info.is_write])


def decomposed(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a composite operator as the operators that it is made of."""
    return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def unregister(library: torch.library.Library) -> None:
    """Gives each operator back the kernel that it had before."""
    library._destroy()


def has_kernel(operator: Any, key: str) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)

"""A call is a form, which holds all that is not a tensor or a number, and the values that the form names."""

from typing import Any, NamedTuple

import torch

from tilewright.kernels.config import Config
from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.program import IDENTITY
from tilewright.kernels.epilogue.trace import Activation
from tilewright.kernels.errors import ArgumentError, ArgumentTypeError, DeviceError, ShapeError, UnsupportedError
from tilewright.kernels.operands import B_SLOTS, OUT_SLOTS
from tilewright.kernels.posing import Posed, View, pose
from tilewright.kernels.posing.shapes import Shape, result_shape
from tilewright.kernels.posing.terms import INPUT, Operands, default_out_dtype, formula_for


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.torch_name)


DTYPES = {torch_dtype(dtype): dtype for dtype in DType}
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
OPERAND_DTYPES = tuple(dtype for dtype in DTYPES if dtype is not torch.int32)


class Form(NamedTuple):
    names: tuple[str, ...] = ("a", "b")  # as `posing.terms` gives them
    formula: str = IDENTITY.text
    transposed: bool = False  # b comes as a layer's weight, [N, K]
    fast_accum: bool = False
    out_dtype: torch.dtype | None = None
    config: Config | None = None


def _layer(transposed: bool, biased: bool, activation: str | None, gated: bool = False) -> Form:
    formula, _, inputs, *_ = formula_for(("bias",) * biased, (False,) * biased, activation, gated, None)
    return Form(("a", *B_SLOTS[: 1 + gated], *inputs), formula, transposed)


# The forms of the commonest calls are made beforehand. The keys are by activation, and then by whether there is a bias.
_ACTIVATIONS = (None, *map(str, Activation))
PRODUCTS = {name: (_layer(False, False, name), _layer(False, True, name)) for name in _ACTIVATIONS}
LINEARS = {name: (_layer(True, False, name), _layer(True, True, name)) for name in _ACTIVATIONS}
GATED = {name: _layer(True, False, name, gated=True) for name in _ACTIVATIONS}
PLAIN = Form()


def named(form: Form, values: tuple[Any, ...]) -> dict[str, Any]:
    operands = dict(zip(form.names, values, strict=True))
    for slot in B_SLOTS if form.transposed else ():
        if slot in operands and (weight := operands[slot]).dim() > 1:
            if weight.dim() > 2:
                raise ShapeError(f"Expected a weight of 1 or 2 dimensions, but got the shape {tuple(weight.shape)}.")
            operands[slot] = weight.mT
    return operands


def tensors_of(operands: Operands) -> dict[str, torch.Tensor]:
    return {name: value for name, value in operands.items() if isinstance(value, torch.Tensor)}


def result_dtype(form: Form, operands: Operands) -> torch.dtype:
    dtype = operands["a"].dtype
    if "out" in operands:
        return operands["out"].dtype
    if form.out_dtype is not None or dtype not in DTYPES:
        return form.out_dtype or dtype
    return torch_dtype(default_out_dtype(DTYPES[dtype], operands))


def check(form: Form, operands: Operands) -> Shape:
    """The result's shape, if the operands' devices, dtypes and shapes all fit."""
    a, tensors = operands["a"], tensors_of(operands)
    for name, tensor in tensors.items():
        if tensor.device != a.device:
            raise DeviceError(f"Expected every tensor on a's device, {a.device}, but got {name} on {tensor.device}.")
        if expected := _unmet_dtype(name, tensor.dtype, form, tensors):
            raise ArgumentTypeError(f"Expected the dtype of {name} to be {expected}, but got {tensor.dtype}.")
    if "offsets" in tensors and tensors["offsets"].numel() == 0:
        raise ArgumentError("Expected at least one group, but got no offsets.")
    return result_shape(operands)


def _unmet_dtype(name: str, dtype: torch.dtype, form: Form, tensors: Operands) -> object:
    a_dtype = tensors["a"].dtype
    if name == "b" and dtype in FP8_DTYPES and a_dtype in FP8_DTYPES:
        return None
    if name.startswith(INPUT):
        return "real, as a's is" if dtype.is_complex and not a_dtype.is_complex else None
    if name in B_SLOTS:
        expected = a_dtype if name == "b" else tensors["b"].dtype
    elif name in OUT_SLOTS:
        expected = form.out_dtype or tensors["out"].dtype
    else:
        expected = {"offsets": torch.int32, "scale_a": torch.float32, "scale_b": torch.float32}.get(name, dtype)
    return None if dtype == expected else expected


def uses_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def posed(form: Form, operands: Operands) -> Posed:
    """For operands that passed `check`. It raises `UnsupportedError` for a call that no kernel could take."""
    tensors, out_dtype = tensors_of(operands), result_dtype(form, operands)
    for dtype in (out_dtype, *(tensor.dtype for tensor in tensors.values())):
        if dtype not in DTYPES:
            raise UnsupportedError(f"No kernel reads or writes {dtype}.")
    views = {
        name: View(DTYPES[tensor.dtype], tuple(tensor.shape), tensor.stride(), tensor.data_ptr())
        for name, tensor in tensors.items()
    }
    try:
        return pose(form.formula, {**operands, **views}, DTYPES[out_dtype], form.fast_accum, uses_tf32())
    except ShapeError as error:  # the shapes fit each other, so an axis is too long for a kernel
        raise UnsupportedError(str(error)) from None

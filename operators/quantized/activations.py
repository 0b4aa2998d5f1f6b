"""Products that round their input to FP8 first, in one small kernel, and then multiply it by an FP8 weight's codes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.arguments.gemm_args import GemmArgs
from tilewright.kernels.arguments.shapes import result_shape
from tilewright.kernels.arguments.views import dense_strides
from tilewright.kernels.common import quantize
from tilewright.kernels.epilogue.graph import Node, flatten, node
from tilewright.kernels.epilogue.program import IDENTITY, MAX_INPUTS, MAX_STEPS, NUMBER, Input, InputKind, Program
from tilewright.kernels.operands import B_SLOTS, Role
from tilewright.kernels.problem import ALIGNMENT_BYTES
from tilewright.operators import devices, helper_kernels, prepare
from tilewright.operators.launch_cache import Launch
from tilewright.operators.prepare import Describe, Values
from tilewright.operators.quantized.held import Activations, gpu_of
from tilewright.operators.quantized.weight import QuantizedWeight
from tilewright.operators.tensors import DTYPES, result_dtype

_CODES = torch.float8_e4m3fn
_TENSOR = Input(InputKind.MATRIX, DTYPES[torch.float32])
_ADDED = 4  # the most inputs, or steps, that scaling adds to a program


class _Operand(NamedTuple):
    role: Role
    name: str
    value: Any
    source: int


def applies_to(args: GemmArgs) -> bool:
    """Otherwise the weight is dequantised, and the input stays as it is."""
    bs, a, gpu = args.every(Role.B), args.a, gpu_of(args.a.device)
    if not all(type(b) is QuantizedWeight and b._header.activations and b._header.transposed for b in bs):
        return False
    if len({(b._header.activations, b._header.format) for b in bs}) > 1 or gpu is None:
        return False
    has_kernels = gpu.is_hopper if _by_block(args) else gpu.capability >= quantize.FIRST_CAPABILITY
    program = Program.parse(args.program)
    has_room = len(program.inputs) + _ADDED <= MAX_INPUTS and len(program.steps) + _ADDED <= MAX_STEPS
    is_cut = args.transposed or (Role.OFFSETS in args.roles and args.b.dim() == 2) or Role.SCALE_A in args.roles
    fits = a.dtype is not torch.float64 and a.numel() != 0 and a.shape[-1] % quantize.CHUNK == 0
    return has_kernels and has_room and fits and not is_cut


def stand_ins(args: GemmArgs) -> list[GemmArgs]:
    """The FP8 products of a call, on tensors that have no values."""
    codes, scales = (args.a.new_empty_strided(*layout, dtype=dtype) for *layout, dtype in _layouts(args))
    made: Values = (codes, scales)
    calls: list[GemmArgs] = []
    for each in args.split():
        if _needs_up(each):
            calls += _product(each, made, 0, int, of_up=True), _product(each, (*made, _blank_up(each)), 0, int)
        else:
            calls.append(_product(each, made, 0, int))
    return calls


def prepared(siblings: list[Describe], flat: Values, scales_of: Callable[[int], int]) -> Launch | None:
    """`scales_of` gives the place of a weight's scales from that of its codes. None if the kernel cannot be loaded."""
    args, count = siblings[0](flat), len(flat)
    index, quantizing = devices.gpu_index(args.a.device), _quantizing(args)
    if index is None or not (executable := helper_kernels.bound(quantizing.plan, quantize.SLOTS, index)):
        return None
    new_codes, new_scales = (devices.allocator(args.a.device, shape, dtype, it) for shape, it, dtype in _layouts(args))
    is_dense, stream = flat[0].is_contiguous() and flat[0].data_ptr() % ALIGNMENT_BYTES == 0, devices.current_stream

    def launch_of(describe: Describe, values: Values, of_up: bool = False) -> Launch:
        def product(values: Values) -> GemmArgs:
            return _product(describe(values[:count]), values[count:], count, scales_of, of_up)

        return prepare.prepare(product(values), values, product).launch

    def multiplier(describe: Describe) -> Launch:
        values = (*flat, new_codes(), new_scales())
        if not _needs_up(own := describe(flat)):
            return launch_of(describe, values)
        up, gate = launch_of(describe, values, of_up=True), launch_of(describe, (*values, _blank_up(own)))
        return lambda *values: gate(*values, up(*values))

    first, *others = map(multiplier, siblings)

    def launch(*flat: Any) -> Any:
        source = flat[0] if is_dense else flat[0].clone(memory_format=torch.contiguous_format)
        codes, scales = new_codes(), new_scales()
        executable(stream(index), source.data_ptr(), codes.data_ptr(), scales.data_ptr())
        result = first(*flat, codes, scales)
        for other in others:
            result += other(*flat, codes, scales)
        return result

    return launch


def _by_block(args: GemmArgs) -> bool:
    return args.b._header.format.group_size > 0


def _needs_up(args: GemmArgs) -> bool:
    """Block scales go with one product, so a gate's epilogue reads the other's result."""
    return _by_block(args) and args.roles.count(Role.B) == 2


def _blank_up(args: GemmArgs) -> Tensor:
    return args.a.new_empty(result_shape(args))


def _quantizing(args: GemmArgs) -> quantize.Quantizing:
    *rows, k = args.a.shape
    power_of_two = args.b._header.activations is Activations.FP8_UE8M0
    return quantize.Quantizing(prod(rows), k, DTYPES[args.a.dtype], _by_block(args), power_of_two)


def _layouts(args: GemmArgs) -> list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]:
    """The shape, strides and dtype of A's codes and of its scales."""
    shape, quantizing = tuple(args.a.shape), _quantizing(args)
    scales = (*shape[:-1], quantizing.row_spans), (*dense_strides(shape[:-1]), quantizing.scale_pitch)
    return [(shape, dense_strides(shape), _CODES), (*scales, torch.float32)]


def _product(args: GemmArgs, made: Values, at: int, scales_of: Callable[[int], int], of_up: bool = False) -> GemmArgs:
    """One sibling's call on FP8. `made` are A's codes, its scales and any up product, and lie from the place `at`."""
    given = [_Operand(*each) for each in zip(args.roles, args.names, args.values, _sources(args), strict=True)]
    by_role = {role: [each for each in given if each.role is role] for role in Role}
    weights = by_role[Role.B][of_up:][: 1 if _by_block(args) else 2]
    factors = [_Operand(Role.A, "a", made[0], at)]
    factors += [
        _Operand(Role.B, name, b.value._parts[0].mT, b.source) for name, b in zip(B_SLOTS, weights, strict=False)
    ]
    factors += by_role[Role.OFFSETS]
    scale_a = _Operand(Role.INPUT, "scale_a", made[1], at + 1)
    scale_bs = [_Operand(Role.INPUT, "scale_b", b.value._parts[1], scales_of(b.source)) for b in weights]
    if _by_block(args):
        (scale_b,) = scale_bs
        factors += [scale_a._replace(role=Role.SCALE_A), scale_b._replace(role=Role.SCALE_B, value=scale_b.value.mT)]
        added = [_Operand(Role.INPUT, "up", up, at + 2) for up in made[2:]]
    else:
        added = [scale_a, *(each._replace(value=each.value.unsqueeze(-2)) for each in scale_bs)]
    if of_up:
        roles, names, values, sources = zip(*factors, strict=True)
        return GemmArgs(roles, names, values, IDENTITY.text, args.fast_accum, args.a.dtype, sources=sources)
    program, order = _rewritten(Program.parse(args.program), _by_block(args), len(added))
    inputs = [*added, *by_role[Role.INPUT]]
    roles, names, values, sources = zip(*factors, *map(inputs.__getitem__, order), *by_role[Role.OUT], strict=True)
    changed: dict[str, Any] = {"roles": roles, "names": names, "values": values, "sources": sources}
    return replace(args, **changed, program=program.text, out_dtype=result_dtype(args))


def _sources(args: GemmArgs) -> list[int]:
    return list(map(args.source, range(len(args.roles))))


def _rewritten(program: Program, by_block: bool, added: int) -> tuple[Program, tuple[int, ...]]:
    """With inputs added in front: the scales of its sums, or the up product. Also each input's place among them all."""
    inputs = (*[_TENSOR] * added, *program.inputs)
    leaves = [Node("number" if each == NUMBER else "tensor") for each in inputs]
    sums = [Node(name) for name in program.accumulator_names[: 1 if by_block else 2]]
    scaled = map(partial(node, "mul"), sums, (node("mul", leaves[0], each) for each in leaves[1:added]))
    values = [*sums, *leaves[:added]] if by_block else list(scaled)
    known: dict[Any, Any] = dict(zip(program.accumulator_names, values, strict=True))
    known |= zip(program.input_names, leaves[added:], strict=True)
    for name, (op, terms) in program.named_steps:
        known[name] = node(op, *(known.get(term, term) for term in terms))
    order, steps, results = flatten([known.get(term, term) for term in program.results], sums, leaves)
    kept = tuple(inputs[place] for place in order)
    return replace(program, inputs=kept, accumulators=len(sums), steps=steps, results=results), order

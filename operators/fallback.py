"""A call as eager torch makes it: where no kernel of ours runs, and as the tuner's baseline."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from tilewright.kernels.arguments.gemm_args import GemmArgs
from tilewright.kernels.epilogue.on_torch import evaluate
from tilewright.kernels.epilogue.patterns import addends, addmm_terms, does_nothing, factors
from tilewright.kernels.epilogue.program import IDENTITY, Program
from tilewright.kernels.operands import INDEX_ROLES, MATRIX_AXES, Role, operands, own_operands
from tilewright.kernels.problem import ALIGNMENT_BYTES, Grouping, Major, Precision, Problem
from tilewright.operators import aten, devices
from tilewright.operators.gather import gathered
from tilewright.operators.tensors import (
    FP8_DTYPES,
    OPERAND_DTYPES,
    PLAIN_TYPES,
    needs_gradients,
    output_dtypes,
    result_dtype,
    torch_dtype,
)
from tilewright.operators.torch_estimate import takes_any_groups
from tilewright.operators.torch_internals import grouped_mm, int_mm, is_intercepted, scaled_mm

Outputs = Sequence[torch.Tensor]


class _Product(NamedTuple):
    """One of torch's products, and what it leaves to do."""

    multiply: Callable[..., torch.Tensor]  # it takes `out`
    dtype: torch.dtype
    rest: Program
    absorbed: Sequence[int] = ()  # the inputs that it has used up


def run(args: GemmArgs, trusts_offsets: bool = False) -> Outputs:
    """Differentiable, for operands whose shapes fit. Bad offsets do no harm, unless it trusts them."""
    return [output for each in gathered(args).split() for output in _finish(each, _one_product(each), trusts_offsets)]


def deliver(outputs: Outputs, args: GemmArgs) -> Outputs:
    """The outputs, copied to `out` if the call has one."""
    return [out.copy_(output) for out, output in zip(args.every(Role.OUT), outputs, strict=False)] or outputs


def prepared(args: GemmArgs) -> Callable[..., Outputs]:
    """A function of the operands of such a call on plain tensors. Its outputs are dense, or the call's own."""
    kind, product, out = args.with_values(()), _one_product(args) if args.siblings == 1 else None, args.first(Role.OUT)
    is_whole = product is not None and does_nothing(product.rest) and product.dtype is result_dtype(args)

    def in_steps(*values: Any) -> Outputs:
        given = kind.with_values(values)
        return deliver(run(given), given) if Role.OUT in kind.roles else [each.contiguous() for each in run(given)]

    def into_out(*values: Any) -> Outputs:
        """torch's products read c safely from their own output, but not a bias."""
        if "bias" in kind.names and values[kind.names.index("bias")].data_ptr() == values[-1].data_ptr():
            return in_steps(*values)
        return (_one_product(kind.with_values(values)).multiply(out=values[-1]),)  # type: ignore[union-attr]

    if is_whole and out is not None and (out.is_contiguous() or _takes_any_strides(args, out)):
        if args.program == IDENTITY.text and args.a.dtype is out.dtype:
            return lambda a, b, out: (torch.matmul(a, b, out=out),)
        return into_out
    if is_whole and out is None and args.a.dtype is result_dtype(args):
        if args.program == IDENTITY.text:
            return lambda a, b: (torch.matmul(a, b).contiguous(),)
        if len(args.values) == 3 and args.b.dim() == 2 and _is_bias(args.values[2], args) and args.values[2].dim() == 1:
            return lambda a, b, bias: (functional.linear(a, b.mT, bias.to(a.dtype)).contiguous(),)
    return in_steps


def _takes_any_strides(args: GemmArgs, out: torch.Tensor) -> bool:
    """mm, bmm and their adding forms do, but not a batch that is folded into rows, or an 8-bit product."""
    return args.a.dtype is out.dtype and args.a.dtype.itemsize > 1 and args.a.dim() == args.b.dim() == out.dim() <= 3


def bound(problem: Problem, slots: Mapping[str, Any]) -> Callable[[], Outputs]:
    """torch's way to a problem whose values are given by slot, as (batch, rows, columns)."""
    if problem.siblings:
        calls = [bound(each, own_operands(slots, problem, sibling)) for sibling, each in enumerate(problem.split())]
        return lambda: [output for call in calls for output in call()]
    roles, values = {}, []
    for slot, spec in operands(problem).items():
        if (role := spec.role if spec else Role.INPUT) is not Role.OUT:
            value, by_group = slots[slot], problem.grouping is Grouping.M and role in (Role.B, Role.SCALE_B)
            roles[slot] = role
            values.append(
                value.flatten() if role in INDEX_ROLES else value.squeeze(0) if spec and not by_group else value
            )
    fast_accum, out_dtype = problem.precision is Precision.FAST_ACCUM, torch_dtype(problem.out_dtype)
    args = GemmArgs(tuple(roles.values()), tuple(roles), tuple(values), problem.epilogue.text, fast_accum, out_dtype)
    aligned = problem.a_aligned and problem.b_aligned
    return partial(run, args, trusts_offsets=aligned and args.a.is_cuda and args.a.dtype is torch.bfloat16)


def spread_over_rows(given: Any, offsets: torch.Tensor, m: int) -> Any:
    """An input of an epilogue that differs between groups of rows, with each row given its own group's values."""
    if not isinstance(given, torch.Tensor) or given.dim() < 3:
        return given
    rows = torch.arange(m, device=given.device, dtype=offsets.dtype)
    groups = torch.searchsorted(offsets, rows, right=True).clamp(max=given.shape[0] - 1)
    return given.expand(-1, m, -1)[groups, rows]


def zero_past(offsets: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """With zeros in the rows that belong to no group."""
    return rows.where(torch.arange(rows.shape[0], device=rows.device)[:, None] < offsets.max(), 0)


def _finish(args: GemmArgs, product: _Product | None, trusts_offsets: bool) -> Outputs:
    program, inputs, out_dtype = Program.parse(args.program), args.every(Role.INPUT), result_dtype(args)
    offsets, by_rows = args.first(Role.OFFSETS), args.grouping is Grouping.M
    if by_rows:
        inputs = [spread_over_rows(given, offsets, args.a.shape[0]) for given in inputs]
    if product is not None:
        program, sums = product.rest, [product.multiply()]
        inputs = [0.0 if index in product.absorbed else given for index, given in enumerate(inputs)]
    elif offsets is not None and trusts_offsets:
        sums = [grouped_mm(args.a, b, offs=offsets) for b in args.every(Role.B)]
    elif offsets is not None and _suits_grouped_mm(args):
        ends = offsets.cummax(0).values.clamp(0, args.a.shape[0 if by_rows else 1])
        sums = [grouped_mm(args.a, b, offs=ends) for b in args.every(Role.B)]
        sums = [zero_past(ends, each) for each in sums] if by_rows else sums
    else:
        sums = [_widened_product(args, b) for b in args.every(Role.B)]
    if does_nothing(program):
        return [_converted(sums[0], out_dtype)]
    if args.a.dtype not in OPERAND_DTYPES:  # wide integers would not survive fp32
        sums = [each.to(torch.promote_types(each.dtype, torch.float64)) for each in sums]
    outputs = list(evaluate(program, sums, inputs, out_dtype))
    for index, term in enumerate(program.results):
        if by_rows and not trusts_offsets:
            outputs[index] = zero_past(offsets, outputs[index])
        elif term in (*program.input_names, *program.results[:index]) or not program.is_basic:  # it may share memory
            outputs[index] = outputs[index].clone()
    return list(map(_converted, outputs, output_dtypes(args)))


def _suits_grouped_mm(args: GemmArgs) -> bool:
    """Once the offsets are made to rise, which torch's kernel trusts them to."""
    a, offsets, index = args.a, args.first(Role.OFFSETS), devices.gpu_index(args.a.device)
    if index is None or is_intercepted() or needs_gradients(args):
        return False
    majors = Major.K if a.stride(1) == 1 else Major.M, Major.N if args.b.stride(-1) == 1 else Major.K
    takes_groups = takes_any_groups(devices.describe(index), args.grouping, *majors)
    is_plain = _working_dtype(args) is a.dtype and a.numel() > 0
    calls = ({"a": a, "b": b, "offsets": offsets} for b in args.every(Role.B))
    aligned = all(type(it) in PLAIN_TYPES and it.data_ptr() % ALIGNMENT_BYTES == 0 for it in (a, *args.every(Role.B)))
    return takes_groups and is_plain and aligned and all(aten.keywords("_grouped_mm", call) for call in calls)


def _converted(output: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype in FP8_DTYPES:  # kernels saturate, where a cast gives NaN
        output = output.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return output.to(dtype)


def _working_dtype(args: GemmArgs) -> torch.dtype:
    dtype, out_dtype = args.a.dtype, result_dtype(args)
    if not Program.parse(args.program).is_basic and dtype in OPERAND_DTYPES:  # it says itself where it rounds
        out_dtype = torch.float64 if torch.float64 in output_dtypes(args) else torch.float32
    if dtype is torch.int8:
        return torch.float64  # exact, and every device multiplies it
    if dtype in FP8_DTYPES or (dtype.itemsize == 2 and dtype.is_floating_point and out_dtype is torch.int32):
        return torch.float32
    return dtype if out_dtype in FP8_DTYPES else torch.promote_types(dtype, out_dtype)


def _widened_product(args: GemmArgs, b: torch.Tensor) -> torch.Tensor:
    a, b = args.a.to(_working_dtype(args)), b.to(_working_dtype(args))
    if Role.SCALE_A in args.roles:
        a, b = _block_scaled(a, args, Role.SCALE_A), _block_scaled(b, args, Role.SCALE_B)
    if (offsets := args.first(Role.OFFSETS)) is None:
        return a @ b
    return _by_group(a, b, [0] * len(offsets) if offsets.is_meta else offsets.tolist())


def _block_scaled(operand: torch.Tensor, args: GemmArgs, role: Role) -> torch.Tensor:
    scales = args.first(role)
    for dim, axis in zip((-2, -1), MATRIX_AXES[role], strict=True):
        if axis is not None and axis.block > 1:
            scales = scales.repeat_interleave(axis.block, dim).narrow(dim, 0, operand.shape[dim])
    return operand * scales


def _by_group(a: torch.Tensor, b: torch.Tensor, offsets: list[int]) -> torch.Tensor:
    total = a.shape[0] if b.dim() == 3 else a.shape[1]
    ends = [min(end, total) for end in accumulate(offsets, max, initial=0)]
    parts = [slice(start, end) for start, end in pairwise(ends)]
    if b.dim() == 2:
        return torch.stack([a[:, part] @ b[part] for part in parts])
    rest = a.new_zeros(total - ends[-1], b.shape[-1])
    return torch.cat([*(a[part] @ weight for part, weight in zip(parts, b, strict=True)), rest])


def _one_product(args: GemmArgs) -> _Product | None:
    """None where torch has no product for the operands as they are."""
    a, b, program = args.a, args.b, Program.parse(args.program)
    if program.accumulators > 1 or Role.OFFSETS in args.roles:
        return None
    if a.dtype in FP8_DTYPES:
        return _scaled_product(args, program) if a.is_cuda else None
    if Role.SCALE_A in args.roles:
        return None
    if a.dtype is torch.int8:
        return _Product(partial(int_mm, a, b), torch.int32, program) if a.is_cuda and aten.int_mm_takes(a, b) else None
    if (wide := _working_dtype(args)) is a.dtype:
        return _float_product(args, program)
    differentiated = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if a.is_cuda and a.dim() == b.dim() == 2 and a.dtype.itemsize == 2 and wide is torch.float32 and not differentiated:
        return _Product(partial(torch.mm, a, b, wide), wide, program)
    return None


def _float_product(args: GemmArgs, program: Program) -> _Product:
    a, b, inputs = args.a, args.b, args.every(Role.INPUT)
    plain = a.dtype.is_floating_point and not a.is_nested and a.layout is b.layout is torch.strided
    if plain and (terms := dict(zip(addmm_terms(program), inputs, strict=False))):
        c = terms.pop("c")
        # A factor of 0 makes torch skip an operand, and so lose its NaNs.
        numbers = all(isinstance(factor, (int, float)) and factor != 0 for factor in terms.values())
        addable = numbers and isinstance(c, torch.Tensor) and c.dtype == a.dtype
        if addable and a.dim() == b.dim() == 2:
            return _Product(partial(torch.addmm, c, a, b, **terms), a.dtype, IDENTITY)
        if addable and a.dim() == b.dim() == 3 and len(a) == len(b):
            return _Product(partial(torch.baddbmm, c, a, b, **terms), a.dtype, IDENTITY)
    for index, rest in addends(program) if plain and b.dim() == 2 else ():
        if _is_bias(inputs[index], args):
            return _Product(partial(_linear, a, b, inputs[index].flatten().to(a.dtype)), a.dtype, rest, (index,))
    return _Product(partial(torch.matmul, a, b), a.dtype, program)


def _is_bias(given: Any, args: GemmArgs) -> bool:
    return isinstance(given, torch.Tensor) and given.dim() > 0 and given.numel() == given.shape[-1] == args.b.shape[-1]


def _linear(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    if out is None:
        return functional.linear(a, b.mT, bias)
    torch.addmm(bias, a.flatten(0, -2), b, out=out.flatten(0, -2))
    return out


def _scaled_product(args: GemmArgs, program: Program) -> _Product | None:
    """`torch._scaled_mm`, with the call's scales if this build of torch takes them."""
    a, b, inputs, out_dtype = args.a, args.b, args.every(Role.INPUT), result_dtype(args)
    out_dtype = out_dtype if out_dtype.itemsize == 2 else torch.float32

    def attempt(scales: Sequence[Any], dtype: torch.dtype, rest: Program, absorbed: Sequence[int]) -> _Product | None:
        fast_accum = args.fast_accum and Role.SCALE_A not in args.roles
        if not aten.scaled_mm_takes(a, b, scales[0], scales[1], dtype, fast_accum):
            return None
        multiply = partial(scaled_mm, a, b, scales[0], scales[1], out_dtype=dtype, use_fast_accum=fast_accum)
        return _Product(multiply, dtype, rest, absorbed)

    if Role.SCALE_A in args.roles:
        return attempt(
            [args.first(role).mT.contiguous().mT for role in (Role.SCALE_A, Role.SCALE_B)], out_dtype, program, ()
        )
    places, rest = factors(program)
    if places and all(isinstance(inputs[place], torch.Tensor) for place in places):
        scales = [inputs[place].contiguous() for place in places]
        if found := attempt(scales, out_dtype, rest, places) or attempt(scales[::-1], out_dtype, rest, places):
            return found
    one = a.new_ones((), dtype=torch.float32)
    return attempt([one, one], out_dtype if does_nothing(program) else torch.float32, program, ())

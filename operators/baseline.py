"""A call as eager torch makes it: the fallback, and the rival in the tuner's races."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.nn import functional

from tilewright.kernels.epilogue.on_torch import evaluate
from tilewright.kernels.epilogue.program import IDENTITY, Program, Step, Term
from tilewright.kernels.operands import B_SLOTS, OUT_SLOTS
from tilewright.kernels.posing.terms import INPUT, Operands, inputs_of
from tilewright.kernels.problem import SCALE_BLOCK, Grouping, Precision, Problem
from tilewright.operators.form import FP8_DTYPES, OPERAND_DTYPES, torch_dtype

Outputs = tuple[torch.Tensor, ...]
Multiply = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def run(formula: str, operands: Operands, out_dtype: torch.dtype, fast_accum: bool = False) -> Outputs:
    """Differentiable, on operands whose shapes fit. It reads offsets on the host, so that bad ones do no harm."""
    return _run(Program.parse(formula), operands, out_dtype, fast_accum)


def bound(problem: Problem, slots: Mapping[str, Any]) -> Callable[[], Outputs]:
    """torch's way to a problem whose values are given by slot, as (batch, rows, columns)."""

    def shaped(slot: str, value: Any) -> Any:
        if slot == "offsets":
            return value.flatten()
        by_group = problem.grouping is Grouping.M and slot in (*B_SLOTS, "scale_b")
        return value.squeeze(0) if isinstance(value, torch.Tensor) and not by_group else value

    operands = {INPUT * slot.startswith("in") + slot: shaped(slot, value) for slot, value in slots.items()}
    operands = {name: value for name, value in operands.items() if name not in OUT_SLOTS}
    a, aligned = operands["a"], problem.a_aligned and problem.b_aligned
    grouped = None
    if "offsets" in operands and a.is_cuda and a.dtype is torch.bfloat16 and aligned:
        grouped = partial(torch._grouped_mm, offs=operands["offsets"])
    out_dtype, fast_accum = torch_dtype(problem.out_dtype), problem.precision is Precision.FAST_ACCUM
    return partial(_run, problem.epilogue, operands, out_dtype, fast_accum, grouped)


def spread_over_rows(given: Any, offsets: torch.Tensor, m: int) -> Any:
    """An input of an epilogue that differs between groups of rows, with each row given its own group's values."""
    if not isinstance(given, torch.Tensor) or given.dim() < 3:
        return given
    rows = torch.arange(m, device=given.device, dtype=offsets.dtype)
    groups = torch.searchsorted(offsets, rows, right=True).clamp(max=given.shape[0] - 1)
    return given.expand(-1, m, -1)[groups, rows]


def _run(
    program: Program, operands: Operands, out_dtype: torch.dtype, fast_accum: bool, multiply: Multiply | None = None
) -> Outputs:
    a, b, inputs = operands["a"], operands["b"], inputs_of(operands)
    if "offsets" in operands and b.dim() == 3:
        inputs = [spread_over_rows(given, operands["offsets"], a.shape[0]) for given in inputs]
    if fused := _with_scales(program, operands, inputs, out_dtype, fast_accum) or _with_bias(
        program, operands, inputs, out_dtype
    ):
        sums, program, absorbed = fused
        planes, inputs = [sums], [0.0 if index in absorbed else given for index, given in enumerate(inputs)]
    else:
        multiply = multiply or partial(_product, operands=operands, out_dtype=out_dtype)
        planes = [multiply(a, operands[slot]) for slot in B_SLOTS[: program.accumulators]]
    if program != IDENTITY and a.dtype not in OPERAND_DTYPES:  # wide integers would not survive fp32
        planes = [plane.to(torch.promote_types(plane.dtype, torch.float64)) for plane in planes]
    outputs = evaluate(program, planes, inputs)
    # An output must not share memory with an input, or with the other output.
    shared = [term in (*program.input_names, *program.results[:index]) for index, term in enumerate(program.results)]
    return tuple(_converted(out.clone() if copy else out, out_dtype) for out, copy in zip(outputs, shared, strict=True))


def _converted(output: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype in FP8_DTYPES:  # kernels saturate, where a cast gives NaN
        output = output.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return output.to(dtype)


def _product(a: torch.Tensor, b: torch.Tensor, operands: Operands, out_dtype: torch.dtype) -> torch.Tensor:
    on_cublas = a.is_cuda and a.dim() == b.dim() == 2 and "offsets" not in operands and "scale_a" not in operands
    if on_cublas and a.dtype is torch.int8 and a.shape[0] > 16 and _suits_8_bit_kernels(a, b):
        return torch._int_mm(a, b)
    wide = _working_dtype(a.dtype, out_dtype)
    differentiated = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if on_cublas and a.dtype.itemsize == 2 and wide is torch.float32 and not differentiated:
        return torch.mm(a, b, out_dtype=wide)
    a, b = a.to(wide), b.to(wide)
    if "scale_a" in operands:
        k, n = b.shape[-2:]
        a = a * operands["scale_a"].repeat_interleave(SCALE_BLOCK, -1)[..., :k]
        b = b * operands["scale_b"].repeat_interleave(SCALE_BLOCK, -2).repeat_interleave(SCALE_BLOCK, -1)[..., :k, :n]
    return _by_group(a, b, operands["offsets"].tolist()) if "offsets" in operands else a @ b


def _working_dtype(dtype: torch.dtype, out_dtype: torch.dtype) -> torch.dtype:
    if dtype is torch.int8:
        return torch.float64  # exact, and every device multiplies it
    if dtype in FP8_DTYPES:
        return torch.float32
    return dtype if out_dtype in FP8_DTYPES else torch.promote_types(dtype, out_dtype)


def _by_group(a: torch.Tensor, b: torch.Tensor, offsets: list[int]) -> torch.Tensor:
    total = a.shape[0] if b.dim() == 3 else a.shape[1]
    ends = [min(end, total) for end in accumulate(offsets, max, initial=0)]
    parts = [slice(start, end) for start, end in pairwise(ends)]
    if b.dim() == 2:
        return torch.stack([a[:, part] @ b[part] for part in parts])
    rest = a.new_zeros(total - ends[-1], b.shape[-1])
    return torch.cat([*(a[part] @ weight for part, weight in zip(parts, b, strict=True)), rest])


def _suits_8_bit_kernels(a: torch.Tensor, b: torch.Tensor) -> bool:
    sizes = (*b.shape, a.storage_offset(), b.storage_offset())
    return a.is_contiguous() and b.mT.is_contiguous() and b.numel() > 0 and not any(size % 16 for size in sizes)


_Fused = tuple[torch.Tensor, Program, tuple[int, ...]]  # the sums, the rest of the program, and the inputs used up


def _with_bias(program: Program, operands: Operands, inputs: list[Any], out_dtype: torch.dtype) -> _Fused | None:
    a, b = operands["a"], operands["b"]
    plain = b.dim() == 2 and not {"offsets", "scale_a"} & operands.keys()
    if plain and a.dtype.is_floating_point and _working_dtype(a.dtype, out_dtype) is a.dtype:
        for index, rest in _addends(program):
            bias = inputs[index]
            if isinstance(bias, torch.Tensor) and bias.dim() and bias.numel() == bias.shape[-1] == b.shape[1]:
                return functional.linear(a, b.mT, bias.flatten().to(a.dtype)), rest, (index,)
    return None


def _with_scales(
    program: Program, operands: Operands, inputs: list[Any], out_dtype: torch.dtype, fast_accum: bool
) -> _Fused | None:
    """`torch._scaled_mm`, for what it takes."""
    a, b = operands["a"], operands["b"]
    if not (a.dtype in FP8_DTYPES and torch.float8_e4m3fn in (a.dtype, b.dtype) and a.is_cuda):
        return None
    if not (a.dim() == b.dim() == 2 and program.accumulators == 1 and "offsets" not in operands):
        return None
    capability = torch.cuda.get_device_capability(a.device)
    if capability < (8, 9) or not _suits_8_bit_kernels(a, b):
        return None
    (m, k), n = a.shape, b.shape[1]
    scaled_mm = partial(torch._scaled_mm, a, b, out_dtype=out_dtype if out_dtype.itemsize == 2 else torch.float32)
    if "scale_a" in operands:
        if capability != (9, 0) or m % 4 or k % (4 * SCALE_BLOCK):
            return None
        return scaled_mm(*(operands[name].mT.contiguous().mT for name in ("scale_a", "scale_b"))), program, ()
    places, rest = _factors(program)
    if places and all(getattr(inputs[place], "dtype", None) is torch.float32 for place in places):
        by_shape = {tuple(inputs[place].shape): inputs[place].contiguous() for place in places}
        if all(inputs[place].numel() == 1 for place in places):
            return scaled_mm(*(inputs[place].reshape(()) for place in places), use_fast_accum=fast_accum), rest, places
        if by_shape.keys() == {(m, 1), (1, n)} and out_dtype is torch.bfloat16:
            return scaled_mm(by_shape[m, 1], by_shape[1, n], use_fast_accum=fast_accum), rest, places
    one = a.new_ones((), dtype=torch.float32)
    return scaled_mm(one, one, use_fast_accum=fast_accum, out_dtype=torch.float32), program, ()


@lru_cache(maxsize=256)
def _addends(program: Program) -> list[tuple[int, Program]]:
    """Each input that is added to the sums before anything else is done to them, with the program less that step."""
    found: list[tuple[int, Program]] = []
    uses, latest = _uses(program), "acc0"
    for name, step in program.named_steps:
        added = [term for term in step.terms if term in program.input_names and uses[term] == 1]
        if program.accumulators == 1 and step.op == "add" and latest in step.terms and uses[latest] == 1 and added:
            found.append((program.input_names.index(str(added[0])), _skipping(program, {name: latest})))
            latest = name
    return found


@lru_cache(maxsize=256)
def _factors(program: Program) -> tuple[tuple[int, ...], Program]:
    """The two inputs whose product the program first multiplies the sums by, if it does, and the rest of it."""
    uses = _uses(program)
    match program.steps[:2]:
        case [Step("mul", (str(left), str(right))), Step("mul", ("t0", "acc0") | ("acc0", "t0"))]:
            if "acc0" not in (left, right) and all(uses[name] == 1 for name in (left, right, "t0", "acc0")):
                places = (program.input_names.index(left), program.input_names.index(right))
                return places, _skipping(program, {"t0": "acc0", "t1": "acc0"})
    return (), program


def _uses(program: Program) -> Counter[Term]:
    return Counter([*program.results, *(term for step in program.steps for term in step.terms)])


def _skipping(program: Program, skipped: Mapping[str, str]) -> Program:
    """The program without some steps, each replaced by an earlier value."""
    renamed: dict[Term, Term] = {}
    steps: list[Step] = []
    for name, step in program.named_steps:
        if name in skipped:
            renamed[name] = renamed.get(skipped[name], skipped[name])
        else:
            renamed[name] = f"t{len(steps)}"
            steps.append(Step(step.op, tuple(renamed.get(term, term) for term in step.terms)))
    return replace(program, steps=tuple(steps), results=tuple(renamed.get(term, term) for term in program.results))

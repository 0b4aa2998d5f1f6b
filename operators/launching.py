"""A checked call on plain tensors, prepared once: what is left for each call is to allocate and to launch."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch.nn import functional

from tilewright.kernels.epilogue.program import IDENTITY, Program
from tilewright.kernels.errors import CompileError, ConfigError, NotCompiledError, UnsupportedError
from tilewright.kernels.operands import OUT_SLOTS
from tilewright.kernels.operands import operands as slots_of
from tilewright.kernels.posing import Posed
from tilewright.kernels.posing.terms import INPUT, Operands
from tilewright.kernels.runtime.executable import Executable, bind
from tilewright.operators import baseline, counting, devices, dispatch, memo
from tilewright.operators.choice import Choice
from tilewright.operators.form import LINEARS, Form, check, named, posed, result_dtype, tensors_of
from tilewright.operators.overlap import check_outputs, overlap_screen
from tilewright.operators.settings import Options, current

MOST_LAUNCHES = 16  # for a batch that no one stride describes. Past this, copying the operands is quicker

Result = torch.Tensor | tuple[torch.Tensor, ...]  # a tuple only for several outputs
Launch = Callable[..., Result]  # it takes the values that the form names


def run(form: Form, values: tuple[Any, ...]) -> Result:
    """For plain tensors that need no gradients."""
    launch = memo.find(form, values[0], values[1], values[2:])
    if launch is None:
        launch = prepare(form, named(form, values), current())
        memo.remember(form, values, launch)
    return launch(*values)


def prepare(form: Form, operands: Operands, options: Options) -> Launch:
    shape, device = check(form, operands), operands["a"].device
    out_dtype = result_dtype(form, operands)
    if 0 in shape:
        return _on_nothing(form, devices.allocator(device, shape, out_dtype))
    if "out" in operands:
        check_outputs(operands)  # before anything is compiled
    try:
        placed, index = pose_on_gpu(form, operands)
    except UnsupportedError as error:
        return _on_torch(form, operands, without_kernel(str(error), form, options))
    if placed.launches > MOST_LAUNCHES and "out" not in operands and (dense := _densifier(operands, shape[:-2])):
        return _after(dense, form, prepare(form._replace(transposed=False), dense(operands), options))
    choice, executable = load(form, placed, index, options)
    if executable is None:
        return _on_torch(form, operands, choice)
    return _on_kernel(form, operands, placed, executable, index, counting.tally_for(choice))


def pose_on_gpu(form: Form, operands: Operands) -> tuple[Posed, int]:
    device = operands["a"].device
    placed, index = posed(form, operands), devices.gpu_index(device)
    if index is None:
        raise UnsupportedError(f"The tensors are on {device}, which is no NVIDIA GPU.")
    return placed, index


def without_kernel(reason: str, form: Form, options: Options) -> Choice:
    if form.config is not None:
        raise ConfigError(f"The config `{form.config}` cannot run this call. {reason}")
    return dispatch.fallback(reason, options)


def load(form: Form, placed: Posed, index: int, options: Options) -> tuple[Choice, Executable | None]:
    """The first choice whose kernels load, and no executable if that is torch."""
    device, problem, reason = devices.open_device(index), placed.problem, ""
    # A pinned config must keep running, even if it spills under a later release or compiler.
    cubins = replace(dispatch.cubins(options), lenient=form.config is not None)
    for choice in dispatch.choices(problem, device.gpu, options, form.config):
        if choice.config is None:
            return choice, None
        try:
            return choice, bind(
                choice.config, problem, placed.placement, device, cubins, pdl=options.pdl, sm_limit=options.sm_limit
            )
        except NotCompiledError as error:
            if form.config is not None or not options.may_fall_back:
                raise
            return dispatch.fallback(str(error), options, problem), None
        except (CompileError, ConfigError) as error:
            if form.config is not None:
                raise
            reason = reason or str(error)
    return dispatch.fallback(f"No kernel for {problem} could be loaded. {reason}", options, problem), None


def _on_kernel(
    form: Form, operands: Operands, placed: Posed, executable: Executable, index: int, tally: counting.Tally
) -> Launch:
    device, current_stream, problem = operands["a"].device, devices.current_stream, placed.problem
    allocate = devices.allocator(device, placed.shape, result_dtype(form, operands))
    slots, outs = list(slots_of(problem)), OUT_SLOTS[: problem.epilogue.outputs]
    # torch's allocator hands a block to one stream at a time, and keeps it for as long as a captured graph lives.
    workspaces = [devices.allocator(device, (size,), torch.uint8) for size in [executable.workspace_bytes] if size]

    in_order = slots == ["a", "b", "out", *placed.slots[2:]] and len(tensors_of(operands)) == len(operands)
    if in_order and not placed.loops:

        def launch_in_order(a: torch.Tensor, b: torch.Tensor, *rest: torch.Tensor) -> Result:
            out = allocate()
            if workspaces:
                rest = (*rest, workspaces[0]())
            if rest:
                executable(current_stream(index), a.data_ptr(), b.data_ptr(), out.data_ptr(), *map(_address, rest))
            else:
                executable(current_stream(index), a.data_ptr(), b.data_ptr(), out.data_ptr())
            tally.calls += 1
            return out

        return launch_in_order

    writes_out = "out" in operands
    order = [*placed.slots, *(() if writes_out else outs)]
    places = [order.index(slot) for slot in slots]
    out_places = [order.index(slot) for slot in outs]
    may_overlap = overlap_screen(operands)
    shifts = _shifts(placed, slots) if placed.loops else []

    def launch(*values: Any) -> Result:
        if writes_out:
            if may_overlap(values):
                check_outputs(named(form, values))
            torch.autograd.graph.increment_version([values[place] for place in out_places])
        else:
            values = (*values, *[allocate() for _ in outs])
        scratch, stream = [make() for make in workspaces], current_stream(index)
        given = [values[place] for place in places]
        arguments = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in given]
        executable(stream, *arguments, *map(_address, scratch))
        for shift in shifts:
            executable(stream, *map(sum, zip(arguments, shift, strict=True)), *map(_address, scratch))
        tally.calls += 1
        return _result([values[place] for place in out_places])

    return launch


_address = torch.Tensor.data_ptr


def _shifts(placed: Posed, slots: list[str]) -> list[list[int]]:
    """For each launch after the first, how many bytes further on each slot's tensor starts."""
    sizes = {slot: operand.dtype.bytes for slot, operand in slots_of(placed.problem).items() if operand}

    def shift(slot: str, steps: tuple[int, ...]) -> int:
        moves = (step * loop.strides.get(slot, 0) for step, loop in zip(steps, placed.loops, strict=True))
        return sum(moves) * sizes.get(slot, 0)

    places = product(*(range(loop.extent) for loop in placed.loops))
    return [[shift(slot, steps) for slot in slots] for steps in places][1:]


def _densifier(operands: Operands, batch: tuple[int, ...]) -> Callable[[Operands], Operands] | None:
    """A function that copies out the operands whose batches are broadcast or permuted, as torch.matmul does."""
    scattered = [
        name
        for name, tensor in tensors_of(operands).items()
        if any(extent > 1 for extent in tensor.shape[:-2])
        and (tensor.shape[:-2] != batch or not tensor.is_contiguous())
    ]

    def dense(given: Operands) -> Operands:
        return {**given, **{name: given[name].expand(*batch, -1, -1).contiguous() for name in scattered}}

    return dense if scattered else None


def _after(change: Callable[[Operands], Operands], form: Form, launch: Launch) -> Launch:
    return lambda *values: launch(*change(named(form, values)).values())


def _on_torch(form: Form, operands: Operands, choice: Choice) -> Launch:
    tally, out_dtype = counting.tally_for(choice), result_dtype(form, operands)
    a, bias = operands["a"], operands.get(f"{INPUT}bias")
    native = None
    if out_dtype is a.dtype and a.dtype.is_floating_point and a.dtype.itemsize > 1 and operands["b"].dim() == 2:
        is_bias = isinstance(bias, torch.Tensor) and (bias.shape, bias.dtype) == (operands["b"].shape[1:], a.dtype)
        if form.names == ("a", "b") and form.formula == IDENTITY.text:
            native = functional.linear if form.transposed else torch.matmul
        elif is_bias and form in LINEARS[None]:
            native = functional.linear

    def launch(*values: Any) -> Result:
        tally.calls += 1
        if native:
            return native(*values).contiguous()
        given = named(form, values)
        if "out" in given:
            check_outputs(given)
        return deliver(
            [out.contiguous() for out in baseline.run(form.formula, given, out_dtype, form.fast_accum)], given
        )

    return launch


def _on_nothing(form: Form, allocate: Callable[[], torch.Tensor]) -> Launch:
    count = Program.parse(form.formula).outputs
    return lambda *values: deliver([allocate() for _ in range(count)], named(form, values))


def deliver(outputs: list[torch.Tensor], operands: Operands) -> Result:
    """The outputs, copied to `out` if the call has one."""
    if "out" in operands:
        outputs = [operands[slot].copy_(output) for slot, output in zip(OUT_SLOTS, outputs, strict=False)]
    return _result(outputs)


def _result(outputs: list[torch.Tensor]) -> Result:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)

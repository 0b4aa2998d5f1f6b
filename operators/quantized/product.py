"""A product with a quantised weight: on the kernel that decodes it, on FP8 kernels, or after dequantising.

A launch takes flat values: the call's own with each weight's codes in its place, and then the weights' other tensors.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.arguments.gemm_args import GemmArgs
from tilewright.kernels.arguments.keywords import B_NAMES, CallKey
from tilewright.kernels.errors import UnsupportedError
from tilewright.kernels.family import best_family
from tilewright.kernels.operands import Role
from tilewright.operators import call, gather, prepare, tensors
from tilewright.operators.launch_cache import Launch, find, picker, remember
from tilewright.operators.overlap import check_outputs
from tilewright.operators.prepare import Describe, Values
from tilewright.operators.quantized import activations, decoding
from tilewright.operators.quantized.held import Header, gpu_of
from tilewright.operators.quantized.weight import QuantizedWeight
from tilewright.operators.tensors import check, converted, needs_gradients, problem_of
from tilewright.operators.torch_internals import TRACED_TYPES

Headers = tuple[tuple[int, Header], ...]  # with the place of each weight among the values
LastPart = Callable[[int], int]  # from the place of a weight's codes to that of its order, or of its FP8 scales


def flattened(values: Values) -> tuple[Headers, Values]:
    flat, headers = list(values), []
    for place, value in enumerate(values):
        if type(value) is QuantizedWeight:
            headers.append((place, value._header))
            flat[place], *others = value._parts
            flat += others
    return tuple(headers), tuple(flat)


def unflattened(headers: Headers, flat: Values) -> Values:
    count = len(flat) - sum(len(header.parts) - 1 for _, header in headers)
    values, others = list(flat[:count]), iter(flat[count:])
    for place, header in headers:
        values[place] = QuantizedWeight(header, [flat[place], *(next(others) for _ in header.parts[1:])])
    return tuple(values)


def are_bs(headers: Headers, kind: CallKey | GemmArgs) -> bool:
    return all(kind.names[place] in B_NAMES for place, _ in headers)


def run(call_key: CallKey, values: Values) -> Any:
    """An eager call's result, or None where it needs the custom op or torch."""
    headers, flat = flattened(values)
    if launch := find((call_key, headers), flat):
        return launch(*flat)
    if not are_bs(headers, call_key) or any(isinstance(value, TRACED_TYPES) for value in flat):
        return None
    headers, flat = flattened(values := converted(call_key, values))
    args = tensors.describe(call_key, values)
    if call.why_not_ours(args) or needs_gradients(args):
        return None
    return launch_for(call_key, headers, flat, partial(tensors.describe, call_key))(*flat)


def launch_for(kind: Hashable, headers: Headers, flat: Values, describe: Describe) -> Launch:
    key = (kind, headers)
    if launch := find(key, flat):
        return launch
    ends, end = {}, len(flat)
    for place, header in reversed(headers):
        ends[place], end = end - 1, end - len(header.parts) + 1
    return remember(key, flat, _prepared(flat, lambda flat: describe(unflattened(headers, flat)), ends.__getitem__))


def as_launched(args: GemmArgs) -> GemmArgs:
    """The call that dispatch is asked about. Its operands may be stand-ins, with the right shapes only."""
    if not any(type(b) is QuantizedWeight for b in args.every(Role.B)) or call.why_not_ours(args):
        return args
    if _gathers_first(args):
        args = gather.stand_in(args)
    return _on_codes(args) or _with_bs(args, torch.empty_like)


def launched_calls(args: GemmArgs) -> list[GemmArgs]:
    """`as_launched`, for each launch of a product."""
    if _gathers_first(args):
        args = gather.stand_in(args)
    if activations.applies_to(args):
        return activations.stand_ins(args)
    if on_codes := _on_codes(args):
        return [on_codes]
    if args.siblings > 1:
        return [launched for each in args.split() for launched in launched_calls(each)]
    return [_with_bs(args, torch.empty_like)]


def _gathers_first(args: GemmArgs) -> bool:
    """A is gathered before it is rounded to FP8 or reordered."""
    if args.gather != "a" or type(args.b) is not QuantizedWeight:
        return False
    is_changed = args.b._header.activations or args.b.is_reordered
    return bool(is_changed) or not (launched := _on_codes(args)) or gather.gathers_first(launched)


def _on_codes(args: GemmArgs) -> GemmArgs | None:
    """The call of a kernel that reads the codes, if there is one."""
    if activations.applies_to(args):
        return activations.stand_ins(args)[-1]
    if not _is_packed(args) or (gpu := gpu_of(args.a.device)) is None:
        return None
    try:
        standing = _with_stand_ins(args)
        return standing if best_family(problem_of(standing, check(standing)).problem, gpu) else None
    except UnsupportedError:
        return None


def _prepared(flat: Values, describe: Describe, last_part: LastPart) -> Launch:
    args = describe(flat)
    check(args)
    if Role.OUT in args.roles:
        check_outputs(_with_bs(args, lambda b: b._parts[0]))
    if _gathers_first(args):
        inner = _prepared(
            (gather.gathered(args).a, *flat[1:]), lambda flat: describe(flat).after_gather(flat[0]), last_part
        )
        indices = args.source(args.roles.index(Role.GATHER_A))
        return lambda *flat: inner(gather.sum_rows(flat[0], flat[indices].unsqueeze(1)), *flat[1:])
    launch: Launch | None = None
    siblings: list[Describe] = [partial(_sibling, describe, index) for index in range(args.siblings)]
    if activations.applies_to(args):
        launch = activations.prepared(siblings, flat, last_part)
    elif _on_codes(args):
        launch = _decoding(args, flat, describe, last_part)
    elif len(siblings) > 1:
        launches = [_prepared(flat, sibling, last_part) for sibling in siblings]
        return lambda *flat: tuple([output for each in launches for output in each(*flat)])
    return launch or partial(_dequantizing, describe)


def _decoding(args: GemmArgs, flat: Values, describe: Describe, last_part: LastPart) -> Launch | None:
    reorder = _reordering(args, last_part(args.source(1))) if args.b.is_reordered else None
    given = reorder(flat) if reorder else flat
    prepared = prepare.prepare(_with_stand_ins(describe(given)), given, lambda flat: _with_stand_ins(describe(flat)))
    if prepared.choice and not prepared.choice.config:  # no kernel would load
        return None
    return (lambda *flat: prepared.launch(*reorder(flat))) if reorder else prepared.launch


def _sibling(describe: Describe, index: int, flat: Values) -> GemmArgs:
    """A call of its own, on the values of the whole."""
    if (whole := describe(flat)).siblings == 1:
        return whole
    sources = tuple(map(whole.source, whole.sibling_places()[index]))
    return replace(whole.split()[index], sources=sources, squeezed=whole.squeezed, returns_tuple=True)


def _dequantizing(describe: Describe, *flat: Any) -> Any:
    args = describe(flat)
    return args.present(prepare.run(_with_bs(args, lambda b: decoding.values(b._held))), flat)


def _is_packed(args: GemmArgs) -> bool:
    """Whether the kernel can read each B as it lies."""
    b, bs = args.b, args.every(Role.B)
    if not all(type(each) is QuantizedWeight and each._header._replace(n=b._header.n) == b._header for each in bs):
        return False
    header = b._header
    if b.is_reordered:  # the columns of A follow one order
        shared = all(args.source(place) == args.source(1) for place in args.places(Role.B))
        if not shared or (b.dim() == 3 and Role.OFFSETS not in args.roles):
            return False
    # The sum must run along the weight's K, and only one stride may step between its matrices.
    fits = header.transposed and not args.transposed and (args.a.dim() <= 3 or b.dim() == 2)
    is_cut = Role.OFFSETS in args.roles and b.dim() == 2
    return header.is_packed and header.decoded_dtype is header.dtype and fits and not is_cut


def _with_stand_ins(args: GemmArgs) -> GemmArgs:
    """Each B as a plain tensor of its shape and dtype that begins where its packed bytes do."""

    def stand_in(b: QuantizedWeight) -> Tensor:
        elements = b._parts[0].flatten(-2).view(b._header.dtype)
        return elements.as_strided(b.shape, (*elements.stride()[:-1], 0, 0))

    return replace(_with_bs(args, stand_in), weight_format=args.b._header.format)


def _with_bs(args: GemmArgs, function: Callable[[QuantizedWeight], Tensor]) -> GemmArgs:
    values = [function(each) if type(each) is QuantizedWeight else each for each in args.values]
    return replace(args, values=tuple(values))


def _reordering(args: GemmArgs, place: int) -> Callable[[Values], Values]:
    """What puts the columns of A in the order of the weight's, which lies at this place."""
    if args.b.dim() == 2:
        return lambda flat: (flat[0].index_select(-1, flat[place]), *flat[1:])
    pick = picker([0, args.source(args.roles.index(Role.OFFSETS)), place])

    def by_expert(flat: Values) -> Values:
        a, offsets, orders = pick(flat)
        rows = torch.arange(len(a), device=a.device, dtype=offsets.dtype)
        experts = torch.searchsorted(offsets.contiguous(), rows, right=True).clamp(max=len(orders) - 1)
        return a.gather(-1, orders[experts].long()), *flat[1:]

    return by_expert


call.WEIGHT_TYPES[QuantizedWeight] = call.WeightType(run, as_launched)

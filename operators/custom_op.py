"""The operator `tilewright::gemm`: how torch.compile, export, vmap and dispatch modes see a call.

Exported programs hold its schema and its operands' labels, so arguments may be added with defaults, but never changed.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from math import prod
from types import ModuleType
from typing import Any

import torch
from wrapt import when_imported

from tilewright.kernels.arguments.batching import common_out
from tilewright.kernels.arguments.gemm_args import GemmArgs
from tilewright.kernels.arguments.keywords import B_NAMES, CallKey, bind
from tilewright.kernels.arguments.shapes import result_shape
from tilewright.kernels.config import Config
from tilewright.kernels.epilogue.program import InputKind, Program
from tilewright.kernels.errors import UnsupportedError
from tilewright.kernels.operands import Role
from tilewright.kernels.problem import Grouping
from tilewright.operators import autograd, counters, prepare, settings
from tilewright.operators.gather import gathers_first, stand_in
from tilewright.operators.library import define, library
from tilewright.operators.tensors import PLAIN_TYPES, check, output_specs, problem_of
from tilewright.operators.torch_internals import (
    constant_when_compiled,
    is_autocast_on,
    never_compiled,
    outside_autocast,
)

# The numbers are None if there are none, since torch.export cannot save an empty list of them.
# The config is JSON or empty. The options are JSON, or empty for those in force when it runs.
operator = define(
    "gemm(Tensor[] tensors, Scalar[]? numbers, str[] names, str formula, bool fast_accum, ScalarType? out_dtype, "
    "str config, str options) -> Tensor[]"
)


def call(args: GemmArgs, options: str | None = None) -> list[torch.Tensor]:
    """New outputs, whether or not the call has an `out`."""
    out_dtype, places = args.out_dtype, [place for place, role in enumerate(args.roles) if role is not Role.OUT]
    if Role.OUT in args.roles:
        if not torch.compiler.is_dynamo_compiling():
            check(args)
        if (out := common_out(args)) is not None:
            out_dtype = out.dtype
    if options is None:  # a compiled or exported program keeps the `with` block around it, but no process's options
        options = settings.thread.overrides if torch.compiler.is_compiling() else settings.current().as_overrides
    values, labels = [args.values[place] for place in places], [args.label(place) for place in places]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    numbers = [torch.sym_float(value) for value in values if not isinstance(value, torch.Tensor)] or None
    config = "" if args.config is None else _config_text(tuple(args.config.to_json().items()))
    return operator(tensors, numbers, labels, args.program, args.fast_accum, out_dtype, config, options)


@constant_when_compiled
def _config_text(knobs: tuple[tuple[str, Any], ...]) -> str:
    return json.dumps(dict(knobs))


@lru_cache(maxsize=1024)
def _kind(labels: tuple[str, ...], program: str, fast_accum: bool, out_dtype: Any, config: str) -> GemmArgs:
    roles = tuple(Role.B if label in B_NAMES else Role(label.partition(" ")[0]) for label in labels)
    names = tuple(label.removeprefix(f"{Role.INPUT} ") for label in labels)
    pinned = Config.from_json(json.loads(config)) if config else None
    return GemmArgs(roles, names, (), program, fast_accum, out_dtype, pinned)


def parts(
    tensors: Sequence[torch.Tensor], numbers: Sequence[float] | None, labels: Sequence[str], *rest: Any
) -> tuple[GemmArgs, tuple[Any, ...]]:
    """The kind of call and its values, from the operator's arguments."""
    kind = _kind(tuple(labels), *rest[:4])
    if not numbers:
        return kind, tuple(tensors)
    inputs = zip(kind.places(Role.INPUT), Program.parse(kind.program).inputs * kind.siblings, strict=True)
    by_value = {place for place, given in inputs if given.kind is InputKind.NUMBER}
    sources = iter(tensors), iter(numbers)
    return kind, tuple([next(sources[place in by_value]) for place in range(len(labels))])


def _args(*given: Any) -> GemmArgs:
    kind, values = parts(*given)
    return kind.with_values(values)


@never_compiled
def _run(*given: Any) -> list[torch.Tensor]:
    kind, values = parts(*given)
    if counters.observers:
        show_observers(kind.with_values(values))
    return launched(prepare.launch_for, kind, values, given[-1])


@contextmanager
def inside_operator(options: str) -> Iterator[None]:
    """A registered operator runs under the options that it carries, with no autocast and no gradients."""
    with settings.overriding(options or settings.thread.overrides), outside_autocast(), torch.no_grad():
        yield


def launched(launch_for: Callable[..., Any], kind: GemmArgs, values: Any, options: str) -> list[torch.Tensor]:
    if options or is_autocast_on() or torch.is_grad_enabled():
        with inside_operator(options):
            result = launch_for(kind, values)(*values)
    else:
        result = launch_for(kind, values)(*values)
    return list(result) if isinstance(result, tuple) else [result]


def _fake(*given: Any) -> list[torch.Tensor]:
    args = _args(*given)
    specs = output_specs(args)
    if type(args.a) in PLAIN_TYPES:  # on the meta device, and not traced
        show_observers(args)
    return [args.a.new_empty(shape, dtype=dtype) for shape, dtype in specs]


def show_observers(args: GemmArgs) -> None:
    if counters.observers and gathers_first(args):
        args = stand_in(args)
    for observer in list(counters.observers):
        with suppress(UnsupportedError):
            batched = problem_of(args, result_shape(args))
            for _ in range(batched.launches):
                observer(batched.problem)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.options = inputs[-1]
    autograd.save(ctx, *parts(*inputs))


def _backward(ctx: Any, of_outputs: list[torch.Tensor]) -> tuple[Any, ...]:
    places = [place for place in range(len(ctx.kind.roles)) if place not in ctx.numbers]
    wanted = [place for place, needed in zip(places, ctx.needs_input_grad[0], strict=True) if needed]
    found = autograd.backward(ctx, of_outputs, wanted, partial(_product, ctx.options))
    return [found.get(place) for place in places], *[None] * 7


def _product(options: str, call_key: CallKey, values: tuple[Any, ...]) -> torch.Tensor:
    args = bind(call_key, values)
    return args.present(call(args, options), values)


def _mapped(info: Any, dims: tuple[Any, ...], *given: Any) -> tuple[list[torch.Tensor], list[int]]:
    """The mapped axis becomes the outermost axis of the batch."""
    kind, pairs = parts(*given)[0], list(zip(given[0], dims[0], strict=True))
    if Role.OFFSETS in kind.roles or Role.SCALE_A in kind.roles or kind.siblings > 1:
        if not info.batch_size:
            outputs = _over_nothing(pairs, given[1:])
            return outputs, [0] * len(outputs)
        places = range(info.batch_size)
        slices = [[tensor if dim is None else tensor.select(dim, place) for tensor, dim in pairs] for place in places]
        outputs = [torch.stack(each) for each in zip(*(operator(each, *given[1:]) for each in slices), strict=True)]
        return outputs, [0] * len(outputs)
    rank = max(tensor.dim() - (dim is not None) for tensor, dim in pairs[:2])

    def leading(tensor: torch.Tensor, dim: int) -> torch.Tensor:
        return tensor.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - tensor.dim()))]

    tensors = [tensor if dim is None else leading(tensor, dim) for tensor, dim in pairs]
    if all(dim is None for dim in dims[0][:2]):  # only a and b give the result its batch
        tensors[0] = leading(tensors[0].expand(info.batch_size, *tensors[0].shape), 0)
    if kind.roles.count(Role.B) > 1:
        tensors[1:3] = torch.broadcast_tensors(*tensors[1:3])
    outputs = operator(tensors, *given[1:])
    return outputs, [0] * len(outputs)


def _over_nothing(pairs: list[tuple[torch.Tensor, int | None]], rest: tuple[Any, ...]) -> list[torch.Tensor]:
    """A call on zeros gives the shapes. The results are made of no elements of each input, whose gradient is zero."""
    one = [it.detach() if dim is None else it.new_zeros(it.movedim(dim, 0).shape[1:]) for it, dim in pairs]
    return [
        torch.cat([it.flatten()[:0].to(like) for it, _ in pairs]).view(0, *like.shape) for like in operator(one, *rest)
    ]


def flops(args: GemmArgs) -> int:
    shape = result_shape(args)
    elements = prod(shape[-2:] if args.grouping is Grouping.K else shape)  # groups of the sum share one K
    return 2 * elements * args.multiplied_shape("a")[-1] * args.roles.count(Role.B) // args.siblings


@when_imported("torch.utils.flop_counter")  # which imports Triton, so it is left to those who count
def _register_flops(flop_counter: ModuleType) -> None:
    register = flop_counter.register_flop_formula(operator.overloadpacket, get_raw=True)
    register(lambda *given, out_val: flops(_args(*given)))


library.impl("gemm", _run, "CompositeExplicitAutograd")
library.impl("gemm", _fake, "Meta")  # it serves fake tensors too; `register_fake` would slow the import by a fifth
torch.library.register_autograd(operator, _backward, setup_context=_save, lib=library)
torch.library.register_vmap(operator, _mapped, lib=library)

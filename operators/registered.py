"""The operator `tilewright::gemm`: how torch.compile, export, vmap and dispatch modes see a call.

Exported programs hold its schema, so arguments may be added with defaults, but never changed.
"""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple

import torch

from tilewright.kernels.config import Config
from tilewright.kernels.epilogue.program import InputKind, Program
from tilewright.kernels.errors import UnsupportedError
from tilewright.kernels.operands import OUT_SLOTS
from tilewright.kernels.posing.terms import INPUT, Operands
from tilewright.operators import counting, launching, saving, settings
from tilewright.operators.form import Form, check, posed, result_dtype, tensors_of

_library = torch.library.Library("tilewright", "DEF")
_library.define(
    "gemm(Tensor[] tensors, Scalar[]? numbers, str[] names, str formula, bool fast_accum, ScalarType? out_dtype, "
    "str config, str options) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
operator = torch.ops.tilewright.gemm.default


class _Arguments(NamedTuple):
    tensors: Sequence[torch.Tensor]
    numbers: Sequence[float] | None  # torch.export cannot save an empty list of them, nor one of mixed types
    names: Sequence[str]  # of the tensors and the numbers together
    formula: str
    fast_accum: bool
    out_dtype: torch.dtype | None
    config: str  # JSON, or empty
    options: str  # JSON, or empty for those in force when it runs

    @property
    def form(self) -> Form:
        return Form(tuple(self.names), self.formula, False, self.fast_accum, self.out_dtype, _config(self.config))

    @property
    def operands(self) -> dict[str, Any]:
        tensors, numbers = iter(self.tensors), iter(self.numbers or ())
        inputs = iter(Program.parse(self.formula).inputs)
        return {
            name: next(numbers if name.startswith(INPUT) and next(inputs).kind is InputKind.NUMBER else tensors)
            for name in self.names
        }


def call(form: Form, operands: Operands, options: str | None = None) -> list[torch.Tensor]:
    """New outputs, whether or not the operands have an `out`."""
    out_dtype = form.out_dtype
    if "out" in operands:
        if not torch.compiler.is_dynamo_compiling():
            check(form, operands)
        out_dtype, operands = operands["out"].dtype, {k: v for k, v in operands.items() if k not in OUT_SLOTS}
    if options is None:  # a compiled or exported program keeps the `with` block around it, but no process's options
        options = settings.thread.overrides if torch.compiler.is_compiling() else settings.current().as_overrides
    tensors = list(tensors_of(operands).values())
    numbers = [torch.sym_float(value) for value in operands.values() if not isinstance(value, torch.Tensor)] or None
    config = "" if form.config is None else _config_text(tuple(form.config.to_json().items()))
    return operator(tensors, numbers, list(operands), form.formula, form.fast_accum, out_dtype, config, options)


def outside_autocast() -> AbstractContextManager[Any]:
    """Operands are cast before they come here, and torch as the fallback must not cast them again."""
    return torch._C._DisableAutocast() if torch._C._is_any_autocast_enabled() else nullcontext()


def _config_text(knobs: tuple[tuple[str, Any], ...]) -> str:
    return json.dumps(dict(knobs))


_config_text._dynamo_marked_constant = True  # type: ignore[attr-defined]


@lru_cache(maxsize=256)
def _config(text: str) -> Config | None:
    return Config.from_json(json.loads(text)) if text else None


def _run(*given: Any) -> list[torch.Tensor]:
    arguments = _Arguments(*given)
    form, operands = arguments.form, arguments.operands
    with settings.overriding(arguments.options or settings.thread.overrides), outside_autocast(), torch.no_grad():
        result = launching.run(form, tuple(operands.values()))
    _show_observers(form, operands)
    return list(result) if isinstance(result, tuple) else [result]


def _describe(*given: Any) -> list[torch.Tensor]:
    arguments = _Arguments(*given)
    form, operands = arguments.form, arguments.operands
    shape, dtype, a = check(form, operands), result_dtype(form, operands), operands["a"]
    if type(a) in (torch.Tensor, torch.nn.Parameter):  # on the meta device, and not traced
        _show_observers(form, operands)
    return [a.new_empty(shape, dtype=dtype) for _ in range(Program.parse(form.formula).outputs)]


def _show_observers(form: Form, operands: Operands) -> None:
    for observer in list(counting.observers):
        with suppress(UnsupportedError):
            placed = posed(form, operands)
            for _ in range(placed.launches):
                observer(placed.problem)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    arguments = _Arguments(*inputs)
    ctx.options = arguments.options
    saving.save(ctx, arguments.form, list(arguments.operands.values()))


def _backward(ctx: Any, of_outputs: list[torch.Tensor]) -> tuple[Any, ...]:
    names = [name for name in ctx.form.names if name not in ctx.numbers]
    wanted = list(compress(names, ctx.needs_input_grad[0]))
    found = saving.backward(ctx, of_outputs, wanted, partial(call, options=ctx.options))
    return [found.get(name) for name in names], *[None] * 7


def _mapped(info: Any, dims: tuple[Any, ...], *given: Any) -> tuple[list[torch.Tensor], list[int]]:
    """The mapped axis becomes the outermost axis of the batch."""
    arguments = _Arguments(*given)
    pairs = list(zip(arguments.tensors, dims[0], strict=True))
    if "offsets" in arguments.names or "scale_a" in arguments.names:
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
    if "b_up" in arguments.names:
        tensors[1:3] = torch.broadcast_tensors(*tensors[1:3])
    outputs = operator(tensors, *given[1:])
    return outputs, [0] * len(outputs)


_library.impl("gemm", _run, "CompositeExplicitAutograd")
_library.impl("gemm", _describe, "Meta")  # it serves fake tensors too; `register_fake` would slow the import by a fifth
torch.library.register_autograd(operator, _backward, setup_context=_save, lib=_library)
torch.library.register_vmap(operator, _mapped, lib=_library)

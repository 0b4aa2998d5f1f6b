"""The operators that a traced graph holds in place of a quantised weight's products and of its values.

`quantized_gemm` takes each B's header as text, or an empty text for a plain B, and the weights' further tensors.
Then come all of `tilewright::gemm`'s arguments, with each weight's codes in its place.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

from torch import Tensor
from wrapt import when_imported

from tilewright.kernels.arguments.gemm_args import GemmArgs
from tilewright.operators import counters, custom_op
from tilewright.operators.launch_cache import Launch
from tilewright.operators.library import define, library
from tilewright.operators.quantized import decoding, product
from tilewright.operators.quantized.held import Header, Held
from tilewright.operators.quantized.product import Headers
from tilewright.operators.quantized.weight import QuantizedWeight
from tilewright.operators.tensors import PLAIN_TYPES, output_specs, with_masks_as_bytes
from tilewright.operators.torch_internals import never_compiled, schema_text

quantized_gemm = define(
    f"quantized_gemm(str[] headers, Tensor[] parts, {schema_text(custom_op.operator).partition('(')[2]}"
)
dequantize = define("dequantize(str header, Tensor[] parts) -> Tensor")


def call(tensors: Sequence[Tensor], *rest: Any) -> list[Tensor] | None:
    """With the arguments of `tilewright::gemm`. None if another operand than a B is quantised."""
    headers, flat = product.flattened(tuple(tensors))
    if not product.are_bs(headers, custom_op.parts(tensors, *rest)[0]):
        return None
    texts = [found.text if (found := dict(headers).get(place)) else "" for place in range(1, headers[-1][0] + 1)]
    return quantized_gemm(texts, flat[len(tensors) :], flat[: len(tensors)], *rest)


def values_of(weight: QuantizedWeight) -> Tensor:
    return dequantize(weight._header.text, weight._parts)


@lru_cache(maxsize=1024)
def headers_of(*texts: str) -> Headers:
    """Each B comes before any number, so its place among the tensors is its place among the values."""
    return tuple((place, Header.parse(text)) for place, text in enumerate(texts, 1) if text)


def described(texts: list[str], parts: list[Tensor], *given: Any) -> GemmArgs:
    """The call that these arguments of `quantized_gemm` make."""
    kind, values = custom_op.parts(*given)
    return kind.with_values(product.unflattened(headers_of(*texts), (*values, *parts)))


@never_compiled
def _run(texts: list[str], parts: list[Tensor], *given: Any) -> list[Tensor]:
    kind, values = custom_op.parts(*given)
    _show_observers(texts, parts, *given)
    return custom_op.launched(partial(_launch_for, headers_of(*texts)), kind, (*values, *parts), given[-1])


def _launch_for(headers: Headers, kind: GemmArgs, flat: tuple[Any, ...]) -> Launch:
    return product.launch_for(kind, headers, flat, partial(with_masks_as_bytes, kind))


def _fake(texts: list[str], parts: list[Tensor], tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    if type(tensors[0]) in PLAIN_TYPES:  # on the meta device, and not traced
        _show_observers(texts, parts, tensors, *rest)
    dense = list(tensors)
    for place, header in headers_of(*texts):
        dense[place] = _fake_values(header.text, [tensors[place]])
    kind, values = custom_op.parts(dense, *rest)
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in output_specs(kind.with_values(values))]


def _show_observers(*given: Any) -> None:
    for args in product.launched_calls(described(*given)) if counters.observers else ():
        custom_op.show_observers(args)


@never_compiled
def _values(text: str, parts: list[Tensor]) -> Tensor:
    return decoding.values(Held(Header.parse(text), parts))


def _fake_values(text: str, parts: list[Tensor]) -> Tensor:
    header = Header.parse(text)
    values = parts[0].new_empty(header._replace(transposed=False).shape(parts), dtype=header.dtype)
    return values.mT if header.transposed else values


@when_imported("torch.utils.flop_counter")
def _register_flops(flop_counter: ModuleType) -> None:
    register = flop_counter.register_flop_formula(quantized_gemm.overloadpacket, get_raw=True)
    register(lambda *given, out_val: custom_op.flops(described(*given)))


for _name, _real, _meta in (("quantized_gemm", _run, _fake), ("dequantize", _values, _fake_values)):
    library.impl(_name, _real, "CompositeExplicitAutograd")
    library.impl(_name, _meta, "Meta")

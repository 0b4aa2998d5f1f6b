"""A quantised weight as a device holds it: packed where a kernel decodes it, and else in the plain layout."""

import json
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.errors import ArgumentError, ArgumentTypeError
from tilewright.kernels.family import best_family
from tilewright.kernels.formats import packing
from tilewright.kernels.gpu import H100, Gpu
from tilewright.kernels.problem import Problem
from tilewright.kernels.weight_format import BLOCK_DEPTH, STRIP_ROWS, WeightFormat, padded_rows
from tilewright.operators import devices
from tilewright.operators.quantized.plain import Plain, slabs
from tilewright.operators.tensors import DTYPES

WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Activations(StrEnum):
    """What a product does to its input first."""

    AS_GIVEN = ""
    FP8 = "fp8"
    FP8_UE8M0 = "fp8-ue8m0"  # its scales are rounded up to powers of two

    @classmethod
    def parse(cls, name: str | None) -> "Activations":
        if name is not None and name not in list(cls):
            raise ArgumentError(f"Expected activations to be None, 'fp8' or 'fp8-ue8m0', but got {name!r}.")
        return cls(name or "")


class Header(NamedTuple):
    """All of a quantised weight but its tensors and its count of experts."""

    format: WeightFormat
    n: int
    k: int
    dtype: torch.dtype
    decoded_dtype: torch.dtype  # to which a code times its group's scale is rounded. Packing depends on it
    activations: Activations
    parts: tuple[str, ...]  # the names of its tensors. The first holds the codes
    block_rows: int = 1
    transposed: bool = False  # it shows itself as (K, N)

    @property
    def is_packed(self) -> bool:
        return self.parts[0] == "packed"

    @property
    def name(self) -> str:
        return f"{self.format}+{self.activations}".removesuffix("+")

    @property
    def text(self) -> str:
        """As a traced graph holds it."""
        return json.dumps([str(self.format), *self[1:]], default=lambda dtype: str(dtype).removeprefix("torch."))

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(text: str) -> "Header":
        format, n, k, dtype, decoded, activations, parts, *rest = json.loads(text)
        dtypes = getattr(torch, dtype), getattr(torch, decoded)
        return Header(WeightFormat.parse(format), n, k, *dtypes, Activations(activations), tuple(parts), *rest)

    def shape(self, parts: Sequence[Tensor]) -> tuple[int, ...]:
        return (*parts[0].shape[:-2], *((self.k, self.n) if self.transposed else (self.n, self.k)))


class Held(NamedTuple):
    header: Header
    parts: Sequence[Tensor]

    @staticmethod
    def of(plain: Plain, dtype: torch.dtype, activations: Activations = Activations.AS_GIVEN) -> "Held":
        if dtype not in WEIGHT_DTYPES:
            raise ArgumentTypeError(f"Expected a weight of bf16, fp16, fp32 or fp64, but got {dtype}.")
        if activations:  # the FP8 kernels read the codes as they are, and multiply the sums by fp32 scales
            decoded = torch.float32
            plain = plain if plain.scales is None else replace(plain, scales=plain.scales.float())
        else:
            decoded = dtype if dtype.itemsize == 2 else plain.exact_dtype
            plain = plain.for_kernel(decoded)
        *_, n, k = plain.shape
        if not activations and has_kernel(plain.format, decoded, plain.codes.device):
            parts = {"packed": _packed(plain, decoded)}
            parts |= {} if plain.order is None else {"order": plain.order.contiguous()}
        else:  # with row scales, as unpacking gives them, so that every device saves the same tensors
            plain = plain if activations and plain.scales is not None else plain.with_row_scales()
            parts = plain.map(Tensor.contiguous).tensors
            parts |= {"codes": parts["codes"].view(torch.float8_e4m3fn)} if activations else {}
        header = Header(plain.format, n, k, dtype, decoded, activations, tuple(parts), plain.block_rows)
        return Held(header, list(parts.values()))

    def to(self, dtype: torch.dtype, device: torch.device, may_repack: bool = True) -> "Held":
        """A wider dtype holds the decoded values as they are, so autocast can take the weight back at no cost."""
        header, is_decoded = self.header, not self.header.activations
        decoded = dtype if dtype.itemsize == 2 and is_decoded else header.decoded_dtype
        packs = is_decoded and has_kernel(header.format, decoded, device)
        if not may_repack or (decoded is header.decoded_dtype and packs == header.is_packed):
            return Held(header._replace(dtype=dtype), [part.to(device) for part in self.parts])
        found = Held.of(self.plain(device), decoded)
        return Held(found.header._replace(dtype=dtype, transposed=header.transposed), found.parts)

    def plain(self, device: torch.device) -> Plain:
        """A copy, untransposed."""
        if not self.header.is_packed:
            return self._piece((), 0, self.header.n).map(lambda tensor: tensor.to(device, copy=True))
        whole = Held(self.header, [part.to("meta") for part in self.parts])._piece((), 0, self.header.n)
        whole = whole.map(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device=device))
        for index, start, end in slabs(whole.shape, self.parts[0].device):
            target = whole.map(itemgetter(index)).rows(start, end).tensors
            for name, tensor in self._piece(index, start, end).tensors.items():
                target[name].copy_(tensor)
        return whole

    def values(self) -> Tensor:
        """Untransposed, by torch's operators."""
        header = self.header._replace(transposed=False)
        values = self.parts[0].new_empty(header.shape(self.parts), dtype=header.dtype)
        for index, start, end in slabs(values.shape, values.device):
            values[(*index, slice(start, end))] = self._piece(index, start, end).dequantize(header.decoded_dtype)
        return values

    def rows(self, start: int, end: int) -> "Held | None":
        """Views of these rows, or None if they begin inside a strip or a block."""
        header, parts = self
        if start % (STRIP_ROWS if header.is_packed else header.block_rows):
            return None
        if header.is_packed:
            return Held(header._replace(n=end - start), (parts[0][..., start : padded_rows(end), :], *parts[1:]))
        codes, *others = self._piece((), start, end).tensors.values()
        return Held(header._replace(n=end - start), (codes.view(parts[0].dtype), *others))

    def _piece(self, index: tuple[slice, ...], start: int, end: int) -> Plain:
        header, format = self.header, self.header.format
        named: dict[str, Any] = {name: part[index] for name, part in zip(header.parts, self.parts, strict=True)}
        if header.is_packed:
            packed = named.pop("packed")[..., start : padded_rows(end), :]
            named |= packing.unpack(packed, format, header.decoded_dtype, end - start, header.k)._asdict()
        named["codes"] = named["codes"].view(torch.uint8)
        plain = Plain(format.encoding, header.k, group_size=format.group_size, block_rows=header.block_rows, **named)
        return plain if header.is_packed else plain.rows(start, end)


def gpu_of(device: torch.device) -> Gpu | None:
    """The meta device stands for an H100, so that a model there shows the problems that it would pose."""
    index = devices.gpu_index(device)
    return H100 if device.type == "meta" else None if index is None else devices.describe(index)


def has_kernel(format: WeightFormat, dtype: torch.dtype, device: torch.device) -> bool:
    gpu = gpu_of(device)
    return gpu is not None and dtype.itemsize == 2 and not format.why_invalid() and _has_kernel(format, dtype, gpu)


@lru_cache(maxsize=256)
def _has_kernel(format: WeightFormat, dtype: torch.dtype, gpu: Gpu) -> bool:
    return best_family(Problem.of(1, STRIP_ROWS, BLOCK_DEPTH, DTYPES[dtype], weight_format=format), gpu) is not None


def _packed(plain: Plain, dtype: torch.dtype) -> Tensor:
    *experts, n, k = plain.shape
    packed = plain.codes.new_empty((*experts, padded_rows(n), plain.format.row_bytes(k)))
    for index, start, end in slabs(plain.shape, packed.device):
        piece = plain.map(itemgetter(index)).rows(start, end)
        packed[(*index, slice(start, padded_rows(end)))] = packing.pack(piece.unpacked, plain.format, dtype, k)
    return packed

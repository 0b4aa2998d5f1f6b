"""Where an epilogue should end: which of a region's members the kernel computes, and which of those it stores."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

import torch
from torch import fx

from tilewright.kernels.epilogue.program import MAX_OUTPUTS
from tilewright.kernels.gpu import Gpu
from tilewright.operators.compiler.inductor import hint
from tilewright.operators.compiler.inputs import Input
from tilewright.operators.compiler.nodes import aten, before_reshapes, is_generated, value
from tilewright.operators.compiler.norms import Norm
from tilewright.operators.compiler.policy import Kind
from tilewright.operators.compiler.products import Product, is_product
from tilewright.operators.compiler.region import Member, Region
from tilewright.operators.compiler.softmax import is_only_picked_from

LAUNCH_US = 3.0  # of a kernel of Inductor's between two of ours, whose dependent launches it keeps apart
BANDWIDTH_SHARE = 0.88  # of the card's peak, which such a kernel reaches
EPILOGUE_SHARE = 0.5  # of that kernel's time, for the bytes that an epilogue moves. It only ranks cuts
OPERATION_BYTES = 0.02  # what one more operation on each element is taken to cost Inductor
SOFTMAX_ELEMENT_US = 1.1e-6  # beyond its reads, for Inductor's running maximum and sum
MOST_TRIED = 3


@dataclass(frozen=True, eq=False)
class Cut:
    region: Region
    kept: frozenset[Member]
    outputs: tuple[Member, ...]
    rest_us: float  # what is left for Inductor
    score_us: float
    norm: Norm | None
    widened: frozenset[Member]  # outputs that are stored in fp32, though their nodes have 16 bits

    def dtype_of(self, output: Member) -> torch.dtype:
        return torch.float32 if output in self.widened else output.dtype

    @property
    def kinds(self) -> set[Kind]:
        kinds = {member.kind for member in self.kept if member.kind}
        return kinds | {Kind.NORM} if self.region.products[0].factor else kinds


class Cutter:
    def __init__(self, region: Region, gpu: Gpu, norm: Norm | None = None) -> None:
        self._region, self._norm, self._bytes_per_us = region, norm, BANDWIDTH_SHARE * gpu.rates.bytes_per_us
        replaced, added = (norm.replaced, [norm.scaled, norm.squares]) if norm else (frozenset(), [])
        self._members = [*(member for member in region.members if member.call not in replaced), *added]
        self._least = frozenset(region.roots).union(*(member.lineage for member in added))
        readers = region.outside_readers(replaced)
        self._read = {member for member, users in readers.items() if any(map(self._is_inductors, users))}
        self._stored = {member for member, users in readers.items() if not all(map(self._is_inductors, users))}
        self._stored.update(added, (member for member in self._members if member.is_reduction))
        self._rounded = {member for member, users in readers.items() if not all(map(is_generated, users))}
        sums = set(filter(_adds_a_residual, region.members))
        self._streams = {it for it in region.members if it.bytes == 2 and not sums.isdisjoint(it.lineage)}
        if not norm:  # its kernel, or another, would add up all the terms at once and store no sum
            later = {member for member in self._streams if any(map(is_generated, readers[member]))}
            self._read |= later
            self._stored -= later - self._rounded
        self._elements = prod(hint(extent) or 1 for extent in value(region.products[0].node).shape)

    def _is_inductors(self, reader: fx.Node) -> bool:
        """Whether a kernel of Inductor's reads all for it. A residual and a later product are added by that product."""
        others = [each for each in reader.all_input_nodes if each not in self._region.aliases]
        is_residual = reader.target is aten.add.Tensor and any(Product.of(before_reshapes(each)) for each in others)
        return is_generated(reader) and not (is_residual or is_only_picked_from(reader, self._region.absorbed))

    def least(self) -> Cut:
        """Only the products. Those can always be stored."""
        found = self._cut(frozenset(self._region.roots))
        assert found
        return found

    def best(self) -> list[Cut]:
        """A few, the most promising first."""
        cuts: dict[frozenset[Member], Cut | None] = {}
        ends = [member for member in self._members if member.is_storable]
        for start in (self._least, self._least.union(*(member.lineage for member in ends if member in self._stored))):
            kept = start
            for tried in (start, *(member.lineage for member in ends)):
                if (more := kept | tried) not in cuts:
                    cuts[more] = self._cut(more)
                if (cut := cuts[more]) and (not (so_far := cuts[kept]) or cut.score_us <= so_far.score_us):
                    kept = more
        return sorted(filter(None, cuts.values()), key=lambda cut: cut.score_us)[:MOST_TRIED]

    def _cut(self, kept: frozenset[Member]) -> Cut | None:
        rest = [member for member in self._members if member not in kept]
        read = {*self._read, *(parent for member in rest for parent in member.parents)} & kept
        outputs = tuple(
            member for member in self._members if member in kept and (member in read or member in self._stored)
        )
        if not 0 < len(outputs) <= MAX_OUTPUTS or not all(member.is_storable for member in outputs):
            return None
        # Inductor adds up a residual in fp32, and rounding it at every sum would soon outweigh every other error.
        streams = self._streams.intersection(outputs)
        if streams & self._rounded & read:
            return None
        widened = frozenset(streams - self._rounded)
        inputs = {each for member in outputs for each in member.term.inputs}
        copied = [each for each in inputs if each.takes_launch or not each.is_stored]
        rest_bytes = (
            _bytes(read) + _bytes(widened) + _bytes(self._stored.intersection(rest)) + OPERATION_BYTES * len(rest)
        )
        rest_bytes += _input_bytes({each for member in rest for each in _own_inputs(member)}) + 2 * _input_bytes(copied)
        rest_us = LAUNCH_US * (bool(read) + any(each.takes_launch for each in copied)) + self.moving_us(rest_bytes)
        rest_us += SOFTMAX_ELEMENT_US * self._elements * any(member.kind is Kind.SOFTMAX for member in rest)
        own_us = EPILOGUE_SHARE * self.moving_us(_bytes(outputs) + _bytes(widened) + _input_bytes(inputs))
        return Cut(self._region, kept, outputs, rest_us, rest_us + own_us, self._norm, widened)

    def moving_us(self, bytes_each: float) -> float:
        return bytes_each * self._elements / self._bytes_per_us


def _adds_a_residual(member: Member) -> bool:
    """A bias is none, and nor is another product, which would have been rounded anyway."""
    if member.call.target not in (aten.add.Tensor, aten.sub.Tensor):
        return False
    addends = [each.tensor for each in _own_inputs(member) if each.is_matrix and value(each.tensor).dim() > 1]
    return not all(value(each).itemsize == 2 and is_product(before_reshapes(each)) for each in addends)


def _bytes(members: Iterable[Member]) -> int:
    return sum(member.bytes for member in members)


def _input_bytes(inputs: Iterable[Input]) -> int:
    return sum(value(each.tensor).itemsize for each in inputs if each.is_matrix)


def _own_inputs(member: Member) -> frozenset[Input]:
    return member.term.inputs.difference(*(parent.term.inputs for parent in member.parents))

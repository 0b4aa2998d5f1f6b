"""Composition: the layout of `outer(inner(i))`."""

import functools
import operator

from tilewright.layouts.errors import LayoutError
from tilewright.layouts.layout import Layout, Leaf, Shape, flat_parts
from tilewright.layouts.merging import coalesced, merged
from tilewright.layouts.scalars import Scalar, exact_quotient, is_power_of_two
from tilewright.layouts.shapes import coprofile
from tilewright.layouts.strides import F2, Axis, Stride, only_term
from tilewright.layouts.tilers import Tiler, by_mode


def composition(layout: Layout, tiler: Tiler) -> Layout:
    """The layout `R`, shaped like `tiler` or finer, with `R(i) == layout(tiler(i))` below the tiler's size."""
    return by_mode(_compose, layout, tiler)


def _compose(outer: Layout, inner: Layout) -> Layout:
    counters: dict[Axis, _Counter] = {}

    def replace(shape: Shape, stride: Stride) -> tuple[Shape, Stride]:
        if type(shape) is tuple:
            shapes, strides = zip(*map(replace, shape, stride), strict=True) if shape else ((), ())
            return shapes, strides
        if stride == 0:
            return shape, 0
        if shape == 1:
            return 1, outer(stride)
        axis, step = only_term(stride, "The inner layout")
        if axis not in counters:
            counters[axis] = _Counter(functools.reduce(operator.getitem, axis, outer))
        return flat_parts(counters[axis].walk(shape, step))

    try:
        result = Layout(*replace(inner.shape, inner.stride))
        if len(counters) > 1:
            coprofile(inner)  # raises if the strides cannot be added
    except LayoutError as error:
        raise LayoutError(f"Cannot compose {outer} with {inner}. {error}") from None
    return result


class _Counter:
    """One mode of the outer layout, read as a mixed-radix counter.

    The inner leaves are replaced one at a time. The results add up to the right value only if the digits that those
    leaves write never carry, so the counter remembers what each of its places has been given.
    """

    def __init__(self, mode: Layout) -> None:
        self.places = merged(mode.leaves)
        self.digit_sums = [0] * len(self.places)
        self.xor_bits = [0] * len(self.places)

    def walk(self, count: Scalar, step: Scalar) -> list[Leaf]:
        """The leaves that give this mode's values at `0, step, ..., (count - 1) * step`."""
        leaves = []
        last = len(self.places) - 1
        for place in range(last):
            radix = self.places[place][0]
            if type(radix) is not int:
                raise LayoutError(f"Only the outer layout's last extent may be symbolic, got {radix} before it.")
            if (beyond := exact_quotient(step, radix)) is not None:
                step = beyond
                continue
            if type(count) is int and type(step) is int and (count - 1) * step < radix:
                last = place
                break
            fitting = exact_quotient(radix, step)
            remaining = None if fitting is None else exact_quotient(count, fitting)
            if remaining is None:
                raise LayoutError(f"{count} steps of {step} neither fit in an extent of {radix} nor divide it evenly.")
            leaves.append(self._write(place, fitting, step))
            count, step = remaining, 1
        leaves.append(self._write(last, count, step))
        return coalesced(leaves) if len(leaves) > 1 else leaves

    def _write(self, place: int, count: Scalar, step: Scalar) -> Leaf:
        radix, stride = self.places[place]
        if place < len(self.places) - 1:
            self.digit_sums[place] += (count - 1) * step
            if self.digit_sums[place] >= radix:
                raise LayoutError(f"The inner leaves together reach {self.digit_sums[place]} in an extent of {radix}.")
        if type(stride) is F2:
            # XOR agrees with addition only where no two digits share a bit.
            if type(count) is not int or not is_power_of_two(step):
                raise LayoutError(f"The XOR stride {stride} needs steps of a power of two, got {count}:{step}.")
            bits = ((1 << (count - 1).bit_length()) - 1) * step
            if bits & self.xor_bits[place]:
                raise LayoutError(f"Two inner leaves overlap under the XOR stride {stride}.")
            self.xor_bits[place] |= bits
        return count, stride * step

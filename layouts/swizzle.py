"""Swizzles: permutations of offsets that spread a tile's rows over the banks of shared memory."""

from dataclasses import dataclass

from tilewright.layouts.errors import LayoutError

MAX_BITS = 256


@dataclass(frozen=True, slots=True, repr=False)
class Swizzle:
    """XORs the `bits`-wide field at bit `base + shift` into the one at `base`. It is its own inverse.

    A negative shift XORs the field at `base` into the one at `base - shift`.
    """

    bits: int
    base: int
    shift: int

    def __post_init__(self) -> None:
        if any(type(value) is not int for value in (self.bits, self.base, self.shift)):
            raise LayoutError(f"Expected three integers, got {self}.")
        if self.bits < 0 or self.base < 0 or abs(self.shift) < self.bits:
            raise LayoutError(f"Expected bits >= 0, base >= 0 and abs(shift) >= bits, got {self}.")
        if self.base + abs(self.shift) + self.bits > MAX_BITS:
            raise LayoutError(f"Expected both fields to lie in the lowest {MAX_BITS} bits, got {self}.")

    def __call__(self, offset: int) -> int:
        field = ((1 << self.bits) - 1) << self.base
        if self.shift >= 0:
            return offset ^ (offset >> self.shift & field)
        return offset ^ ((offset & field) << -self.shift)

    def __repr__(self) -> str:
        return f"Swizzle({self.bits!r},{self.base!r},{self.shift!r})"

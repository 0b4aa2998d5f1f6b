"""The order of the bits in a word of codes, chosen so that few instructions bring two codes into a 16-bit pair.

Each encoding lists the moves that the kernel makes. Where the packer must put each bit follows from them.
"""

from functools import cache
from typing import NamedTuple

from tilewright.kernels.dtypes import DType
from tilewright.kernels.weight_format import Encoding

WORD_BITS, HALF_BITS = 32, 16
_WORD, _HALF = 2**WORD_BITS - 1, 2**HALF_BITS - 1


def both_halves(half: int) -> int:
    return half << HALF_BITS | half


class Move(NamedTuple):
    """It keeps some bits of each half, multiplies, which shifts left by several amounts at once, and rotates."""

    right: int = 0
    kept: int = _HALF
    factor: int = 1
    fills: int = _HALF  # the bits of each half that it provides, if an earlier move provides the rest

    def __call__(self, word: int) -> int:
        product = (word & both_halves(self.kept)) * self.factor & _WORD
        return (product << WORD_BITS | product) >> self.right % WORD_BITS & _WORD

    def source(self) -> str:
        text = "word" if self.kept == _HALF else f"(word & {both_halves(self.kept):#x}u)"
        text += f" * {self.factor:#x}u" * (self.factor > 1)
        return f"rotate_right({text}, {self.right % WORD_BITS})" if self.right else text


class WordOrder(NamedTuple):
    mask: int  # the bits of a half that a code's bits go to, in their order
    pairs: tuple[tuple[Move, ...], ...]

    def pair(self, word: int, index: int) -> int:
        bits = 0
        for move in self.pairs[index]:
            bits ^= (bits ^ move(word)) & both_halves(move.fills)
        return bits & both_halves(self.mask)

    def source(self) -> str:
        """`place_pair` leaves other codes' bits outside `CODE_MASK`, since masking is free in the next instruction."""
        lines = []
        for index, (first, *others) in enumerate(self.pairs):
            text = first.source()
            for move in others:
                text = f"select_bits({both_halves(move.fills):#x}u, {move.source()}, {text})"
            lines.append(f"  {f'if (pair == {index}) ' * (index < len(self.pairs) - 1)}return {text};\n")
        function = f"DEVICE u32 place_pair(u32 word, int pair) {{\n{''.join(lines)}}}\n"
        return f"constexpr u32 CODE_MASK = {both_halves(self.mask):#x}u;\n{function}"


def _each(*moves: Move | tuple[Move, Move]) -> tuple[tuple[Move, ...], ...]:
    return tuple((move,) if isinstance(move, Move) else move for move in moves)


# An integer goes to the low end of the mantissa. A float's sign goes to the sign, and the rest across the boundary
# of exponent and mantissa, where it is the same number but for a power of two, subnormal codes included.
_INT4 = WordOrder(0x000F, _each(Move(), Move(4), Move(8), Move(12)))
_INT8 = WordOrder(0x00FF, _each(Move(), Move(8)))
_E4M3 = {
    DType.BF16: WordOrder(0x87F0, _each(Move(), (Move(factor=16), Move(4, fills=0x0700)))),
    DType.FP16: WordOrder(0xBF80, _each(Move(), (Move(factor=128), Move(factor=2, fills=0x8000)))),
}
_E2M1 = {
    DType.BF16: WordOrder(0x81C0, _each(Move(), Move(3), Move(6), Move(kept=0x001B, factor=0x1084))),
    DType.FP16: WordOrder(
        0x8E00,
        _each(
            Move(),
            Move(factor=256),
            (Move(3), Move(factor=128, fills=0x8000)),
            (Move(factor=32), Move(factor=0x8000, fills=0x8000)),
        ),
    ),
}


def word_order(encoding: Encoding, dtype: DType) -> WordOrder:
    return {Encoding.INT4: _INT4, Encoding.INT8: _INT8, Encoding.FP8: _E4M3[dtype]}.get(encoding, _E2M1[dtype])


@cache
def bit_runs(order: WordOrder) -> list[dict[int, int]]:
    """For each code of a word: how far left some of its bits lie there, and the mask of those bits in the code."""
    targets = [bit for bit in range(HALF_BITS) if order.mask >> bit & 1]
    runs: list[dict[int, int]] = [{} for _ in range(2 * len(order.pairs))]
    for place in range(WORD_BITS):
        ((pair, moved),) = [(pair, it) for pair in range(len(order.pairs)) if (it := order.pair(1 << place, pair))]
        half, target = divmod(moved.bit_length() - 1, HALF_BITS)
        bit, own = targets.index(target), runs[2 * pair + half]
        own[place - bit] = own.get(place - bit, 0) | 1 << bit
    return runs

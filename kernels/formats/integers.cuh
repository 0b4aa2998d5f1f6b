// A code in the mantissa of the float whose last bit is worth 1 gives that float plus the code, with no conversion.
// The zero point is subtracted exactly before the scale multiplies: one FMA would round their product.
struct Decoder : BlockShare {
  static constexpr float ROW_FACTOR = 1;

  using BlockShare::BlockShare;

  DEVICE u32 decode(int pair) const {
    const u32 value = centred(placed(pair), pair);
    return SCALE_BYTES ? multiply_pairs<Half>(value, spread(scales.of_group(group_of(pair)), row_of(pair))) : value;
  }

 private:
  static constexpr u32 BASE = powers_of_two<Half>(IN_BF16 ? 7 : 10), MIDDLE = twice(1 << (CODE_BITS - 1));

  static DEVICE u32 over_base(u32 bits, u32 mask) { return lop3<(FIRST & SECOND) | THIRD>(bits, mask, BASE); }

  // bf16 has room for seven bits. The eighth picks what to subtract, 256 or 128, which leaves the code less 128.
  static DEVICE u32 less_middle(u32 bits) {
    return subtract_pairs<bf16>(over_base(bits, MIDDLE - twice(1)), lop3<(~FIRST & SECOND) | THIRD>(bits, MIDDLE, BASE));
  }

  DEVICE u32 centred(u32 bits, int pair) const {
    const u32 zeros = zero_points.of_group(group_of(pair), BASE >> 8);
    if constexpr (IN_BF16 && CODE_BITS == 8)
      return ZERO_POINTS ? subtract_pairs<bf16>(less_middle(bits), spread(less_middle(zeros), row_of(pair))) : less_middle(bits);
    else
      return subtract_pairs<Half>(over_base(bits, CODE_MASK), ZERO_POINTS ? spread(zeros, row_of(pair)) : BASE | MIDDLE);
  }
};

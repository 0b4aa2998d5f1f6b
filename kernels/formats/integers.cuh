// A code in the low bits of a mantissa needs no conversion. `(code - zero point) * scale` is rounded only once.
struct Decoder : BlockShare {
  using BlockShare::BlockShare;

  DEVICE u32 decode(int pair) const {
    const u32 value = IN_BF16 ? from_subnormal(pair) : from_base(pair);
    return SCALE_BYTES && !FOLDS_EXPONENT ? multiply_pairs<Half>(value, spread(scales.of_group(group_of(pair)), row_of(pair))) : value;
  }

 private:
  static constexpr u32 NEGATIVE = twice(0x8000);

  // The low byte of a bf16 is that number over 2^CODE_EXPONENT, so the code in its upper four bits needs no shift.
  // One FMA centres a code, and scales it too if the zero point is a power of two, whose product with a scale is exact.
  DEVICE u32 from_subnormal(int pair) const {
    constexpr int FOLDED = CODE_EXPONENT - DEFERRED_EXPONENT;
    const int up = CODE_BITS == 4 ? pair % 2 : 0, group = group_of(pair);
    const u32 code = placed(pair - up) & CODE_MASK << 4 * up;
    u32 slope = powers_of_two<bf16>(FOLDED - 4 * up), offset = NEGATIVE | powers_of_two<bf16>(CODE_BITS - 1 - DEFERRED_EXPONENT);
    if constexpr (FOLDS_EXPONENT) {
      slope = spread(multiply_pairs<bf16>(scales.of_group(group), slope), row_of(pair));
      offset = spread(multiply_pairs<bf16>(scales.of_group(group), offset), row_of(pair));
    } else if constexpr (ZERO_POINTS) {
      offset = spread(multiply_pairs<bf16>(zero_points.of_group(group), NEGATIVE | powers_of_two<bf16>(FOLDED)), row_of(pair));
    }
    return fma_bf16_pairs(code, slope, offset);
  }

  // fp16 has no range for that. Its code goes into the mantissa of the number whose last bit is worth 1.
  DEVICE u32 from_base(int pair) const {
    constexpr u32 BASE = powers_of_two<fp16>(10), MIDDLE = twice(1 << (CODE_BITS - 1));
    const u32 zero = ZERO_POINTS ? spread(zero_points.of_group(group_of(pair), BASE >> 8), row_of(pair)) : BASE | MIDDLE;
    return subtract_fp16_pairs(lop3<(FIRST & SECOND) | THIRD>(placed(pair), CODE_MASK, BASE), zero);
  }
};

// A code's bits in their places are its value over 2^CODE_EXPONENT. A multiplication makes that up, and where the range
// allows it is the one by the group's scale.
struct Decoder : BlockShare {
  using BlockShare::BlockShare;

  DEVICE u32 decode(int pair) const {
    u32 value = placed(pair) & CODE_MASK;
    if constexpr (!FOLDS_EXPONENT) value = times_power(value, CODE_EXPONENT);
    return SCALE_BYTES ? multiply_pairs<Half>(value, spread(factors(scales.of_group(group_of(pair))), row_of(pair))) : value;
  }

 private:
  static constexpr int FOLDED = FOLDS_EXPONENT ? CODE_EXPONENT - DEFERRED_EXPONENT : 0;

  static DEVICE u32 times_power(u32 pair, int exponent) {
    return exponent ? multiply_pairs<Half>(pair, powers_of_two<Half>(exponent)) : pair;
  }

  // Two scales, times 2^FOLDED.
  static DEVICE u32 factors(u32 two) {
    if constexpr (SCALE_BYTES == 2) {
      return times_power(two, FOLDED);
    } else if constexpr (!E8M0_SCALES) {  // e4m3 with no sign
      return times_power(times_power(two << (IN_BF16 ? 4 : 7), E4M3_EXPONENT), FOLDED);
    } else if constexpr (IN_BF16) {
      return (two + twice(FOLDED)) << 7;
    } else {
      return pack<fp16>(__uint_as_float(two << 23), __uint_as_float(two >> 16 << 23));
    }
  }
};

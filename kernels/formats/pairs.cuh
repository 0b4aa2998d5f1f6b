// Bits, and arithmetic on two 16-bit floats in one register.
DEVICE u32 rotate_right(u32 word, int bits) { return __funnelshift_r(word, word, bits); }
constexpr DEVICE u32 twice(u32 half) { return half << 16 | half; }

// Any function of three words in one instruction. Written with operators, two constants make it two.
constexpr u32 FIRST = 0xF0, SECOND = 0xCC, THIRD = 0xAA;
template <u32 TABLE> DEVICE u32 lop3(u32 first, u32 second, u32 third) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(bits) : "r"(first), "r"(second), "r"(third), "n"(TABLE & 0xFF));
  return bits;
}

DEVICE u32 select_bits(u32 mask, u32 inside, u32 outside) { return lop3<(FIRST & SECOND) | (THIRD & ~SECOND)>(inside, mask, outside); }

// One half in both. ptxas makes it a modifier of the instruction that reads it.
DEVICE u32 spread(u32 pair, int half) {
  u32 both;
  if (half) asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}" : "=r"(both) : "r"(pair));
  else asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}" : "=r"(both) : "r"(pair));
  return both;
}

template <class T> DEVICE u32 multiply_pairs(u32 a, u32 b) {
  u32 product;
  if constexpr (same_type<T, bf16>) asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  else asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

DEVICE u32 subtract_fp16_pairs(u32 a, u32 b) {
  u32 difference;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  return difference;
}

DEVICE u32 fma_bf16_pairs(u32 a, u32 b, u32 c) {
  u32 sum;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  return sum;
}

template <class T> constexpr DEVICE u32 powers_of_two(int exponent) {
  return twice(same_type<T, bf16> ? (127 + exponent) << 7 : (15 + exponent) << 10);
}

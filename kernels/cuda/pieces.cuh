// An fp32 number as the exact sum of three bf16 pieces, each about 2^-8 of the one before.
constexpr int PIECES = 3;

// Times this, every piece of even the smallest subnormal is a normal number.
constexpr float PIECE_SCALE = 0x1p23f;
// From these magnitudes on, that may make a number overflow, or a sum of products.
constexpr float NO_FINITE_PIECES = 0x1p127f / PIECE_SCALE, NO_FINITE_SUM = NO_FINITE_PIECES / PIECE_SCALE;

DEVICE float low_of(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_of(u32 pair) { return __uint_as_float(pair & 0xFFFF0000); }

// Takes the leading piece off each of two numbers, and returns both in one word.
DEVICE u32 take_pieces(float& low, float& high) {
  const u32 word = pack<bf16>(low, high);
  low -= low_of(word);
  high -= high_of(word);
  return word;
}

// Writes a survey: each word by itself, and then each line from its words.
// A number is negligible if it is this far below its word's largest, or that is this far below its line's.
constexpr float NEGLIGIBLE = 0x1p10f;
// A word is a peak if the square of its largest is over this many times the sum of those squares before it.
constexpr double PEAK = 8;
// The other line may be small where an earlier word is large, so that sum counts at most this many times a typical one.
constexpr double MOST_OVER_TYPICAL = 4;

// Magnitudes are compared by their bits, in which a NaN is the largest of all.
DEVICE u32 magnitude(float number) { return __float_as_uint(fabsf(number)); }

// Every lane of the warp calls it.
DEVICE SurveyedWord survey_word(const Share& share) {
  u32 largest = 0, mask = 0;
  UNROLL for (const float number : share.numbers) largest = max(largest, magnitude(number));
  UNROLL for (int flip = 1; flip < WORD_LANES; flip *= 2) largest = max(largest, __shfl_xor_sync(~0u, largest, flip));
  UNROLL for (int i = 0; i < SHARE; ++i) mask |= u32(fabsf(share.numbers[i]) * NEGLIGIBLE > __uint_as_float(largest)) << i;
  mask <<= threadIdx.x % WORD_LANES * SHARE;
  UNROLL for (int flip = 1; flip < WORD_LANES; flip *= 2) mask |= __shfl_xor_sync(~0u, mask, flip);
  return {mask, __uint_as_float(largest)};
}

// A running sum, to which each lane of a warp adds a number in turn.
struct RunningSum {
  double total = 0;

  DEVICE double before(double own) {
    double sum = own;
    UNROLL for (int by = 1; by < 32; by *= 2)
      if (const double other = __shfl_up_sync(~0u, sum, by); threadIdx.x % 32 >= by) sum += other;
    const double earlier = total + sum - own;
    total += __shfl_sync(~0u, sum, 31);
    return earlier;
  }
};

// One warp takes a line, and clears the masks of its words up to the last peak, and of negligible ones.
DEVICE SurveyedLine survey_line(SurveyedWord* words, int count) {
  const int lane = threadIdx.x % 32;
  int first_word = count, end_word = 0, last_peak = 0, marks = 0;
  u32 largest = 0;
  RunningSum squares, nonzeros, bits;
  for (int word = lane; word - lane < count; word += 32) {
    const float own = word < count ? words[word].largest : 0;
    const double square = double(own) * own, earlier = nonzeros.before(own != 0);
    // The mean of numbers' bits is about their geometric mean.
    const double typical = __uint_as_float(u32(bits.before(magnitude(own)) / fmax(earlier, 1.0)));
    if (square > PEAK * fmin(squares.before(square), MOST_OVER_TYPICAL * earlier * typical * typical)) last_peak = word;
    if (own != 0) first_word = min(first_word, word), end_word = word + 1;
    largest = max(largest, magnitude(own));
  }
  largest = __reduce_max_sync(~0u, largest), last_peak = __reduce_max_sync(~0u, last_peak);
  for (int word = lane; word < count; word += 32) {
    const SurveyedWord own = words[word];
    if (word > last_peak && own.largest * NEGLIGIBLE > __uint_as_float(largest)) marks += __popc(own.mask);
    else words[word].mask = 0;
  }
  marks = __reduce_add_sync(~0u, marks);
  return {largest < magnitude(NO_FINITE_PIECES) ? __uint_as_float(largest) : __uint_as_float(0x7F800000),
          largest ? marks : WORD_K * count + LEAST_PRODUCTS, __reduce_min_sync(~0u, first_word), __reduce_max_sync(~0u, end_word)};
}

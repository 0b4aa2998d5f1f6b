// Writes a survey: each word by itself, and then each line from its words.
// A number is negligible if it is this far below its word's largest, or that is this far below its line's.
constexpr float NEGLIGIBLE = 0x1p10f;
// A word is a peak if the square of its largest is over this many times the sum of those squares before it.
constexpr double PEAK = 8;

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

// One warp takes a line, and clears the masks of its words up to the last peak, and of negligible ones.
DEVICE SurveyedLine survey_line(SurveyedWord* words, int count) {
  const int lane = threadIdx.x % 32;
  int first_word = count, end_word = 0, last_peak = 0, marks = 0;
  u32 largest = 0;
  double earlier = 0;
  for (int word = lane; word - lane < count; word += 32) {
    const float own = word < count ? words[word].largest : 0;
    const double square = double(own) * own;
    double sum = square;
    UNROLL for (int by = 1; by < 32; by *= 2)
      if (const double other = __shfl_up_sync(~0u, sum, by); lane >= by) sum += other;
    if (square > PEAK * (earlier + sum - square)) last_peak = word;
    if (own != 0) first_word = min(first_word, word), end_word = word + 1;
    largest = max(largest, magnitude(own));
    earlier += __shfl_sync(~0u, sum, 31);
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

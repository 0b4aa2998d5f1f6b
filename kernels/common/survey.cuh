// A survey describes each line: each row of A, and each column of a B. Its mask marks the numbers that are not
// negligible and that follow its last peak. Where two lines' masks meet, an FMA is likely to round a sum of about its full size.
static_assert(WORD_K == 32, "a mask has a bit for each number");

struct alignas(WORD_BYTES) SurveyedWord {
  u32 mask;
  float largest;  // magnitude
};

struct alignas(LINE_BYTES) SurveyedLine {
  float largest;             // magnitude, or infinity if a number has no finite pieces
  int marks;                 // in all its masks. A line of zeros makes exact sums, so it has more than K.
  int first_word, end_word;  // that hold a nonzero
};

// Four neighbouring lanes read a word, and each takes one share.
constexpr int WORD_LANES = 4, SHARE = WORD_K / WORD_LANES;
struct alignas(16) Share { float numbers[SHARE]; };

DEVICE Share load_share(const float* line, i64 stride, int k, int end) {
  const float* source = line + k * stride;
  if (stride == 1 && k + SHARE <= end && u64(source) % alignof(Share) == 0) return *reinterpret_cast<const Share*>(source);
  Share share;
  UNROLL for (int i = 0; i < SHARE; ++i, source += stride) share.numbers[i] = k + i < end ? *source : 0;
  return share;
}

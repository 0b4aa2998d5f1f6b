// Replaces accumulators by their sums in fp64, from the operands as they were given, where the survey does not vouch
// for the pieces. A warp holds wgmma's accumulators in blocks of 16 x 8, each laid out as an fp64 or a one-bit MMA's.
// A pass takes a few blocks of the same rows.
class Recompute {
 public:
  // Its loads travel while the caller finishes the accumulators.
  DEVICE Recompute(const Params& params, const WorkTile& work, int warpgroup) : params(params), work(work), warpgroup(warpgroup) {
    UNROLL for (int v = 0; v < VALUES; v += PASS_VALUES) row_bounds.add(surveyed<ROWS>(v)), col_bounds.add(surveyed<COLS>(v));
  }

  DEVICE void mend(Accumulators& acc) {
    if (are_safe(row_bounds, col_bounds)) return;
    // After a shuffle, ptxas cannot work out this thread's indices early, and hold them throughout the main loop.
    own_thread = __shfl_sync(~0u, own_thread, lane());
    NO_UNROLL for (int pass = 0; pass < VALUES / PASS_VALUES; ++pass) mend_pass(acc, pass);
  }

 private:
  static constexpr int PASS_VALUES = PASS_BLOCKS * BLOCK_VALUES, COUNT_STEPS = 4;  // MMAs whose loads are in flight together
  static_assert(DMMA_K == WORD_LANES, "an MMA takes one number from each share of a word");

  enum Side { ROWS, COLS };  // of the atom
  template <Side SIDE> static constexpr bool IS_A = (SIDE == ROWS) != SWAP_AB;
  template <Side SIDE> static constexpr int PASS_LINES = SIDE == ROWS ? BLOCK_ROWS : PASS_BLOCKS * BLOCK_COLS;
  static_assert(PASS_LINES<ROWS> <= 32 && PASS_LINES<COLS> <= 32, "a lane looks up each line of a pass");

  struct Line {  // a row of A, or a column of B
    const float* data;
    i64 stride;
    int number;  // in the survey
  };

  struct Bounds {  // on the lines that a lane has looked up
    int marks = 0x7FFFFFFF;
    float largest = 0;

    DEVICE void add(const SurveyedLine& line) { marks = min(marks, line.marks), largest = fmaxf(largest, line.largest); }
  };

  const Params& params;
  const WorkTile& work;
  const int warpgroup;
  u32 own_thread = warpgroup_thread();
  Bounds row_bounds, col_bounds;

  static DEVICE int lane() { return threadIdx.x % 32; }

  // An infinity times a zero is a NaN, which is not below the limit either.
  DEVICE bool may_overflow(float largest, float other) const { return !(largest * other * params.given_k < NO_FINITE_SUM); }

  // Whether no two of the warp's lines overflow, and their marks are so many that enough must meet. No first word has any.
  DEVICE bool are_safe(Bounds rows, Bounds cols) const {
    const int marks = __reduce_min_sync(~0u, cols.marks);
    const float largest = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(cols.largest)));
    const bool meet = rows.marks + marks - (params.given_k - WORD_K) >= LEAST_PRODUCTS;
    return __all_sync(~0u, meet & !may_overflow(rows.largest, largest));
  }

  // Where K is split, the first part takes the whole sum and the others give zero, so that it is rounded only once.
  DEVICE void mend_pass(Accumulators& acc, int pass) const {
    const int first_value = pass * PASS_VALUES;
    const SurveyedLine row = surveyed<ROWS>(first_value), col = surveyed<COLS>(first_value);
    if (are_safe({row.marks, row.largest}, {col.marks, col.largest})) return;

    u32 overflows = 0, zeros = 0;  // a bit for each value
    UNROLL for (int v = 0; v < PASS_VALUES; ++v) {
      const float of_row = of_line_at<ROWS>(row.largest, v), of_col = of_line_at<COLS>(col.largest, v);
      overflows |= u32(may_overflow(of_row, of_col)) << v, zeros |= u32(of_row == 0 || of_col == 0) << v;
    }
    int first_word = max(__reduce_min_sync(~0u, row.first_word), __reduce_min_sync(~0u, col.first_word));
    int end_word = min(__reduce_max_sync(~0u, row.end_word), __reduce_max_sync(~0u, col.end_word));
    const u32 needed = overflows | with_few_products(first_value, first_word, end_word, zeros);
    if (!__any_sync(~0u, needed)) return;

    if (__any_sync(~0u, overflows)) first_word = 0, end_word = params.line_words;  // a zero times an infinity counts
    double sums[PASS_VALUES] = {};
    multiply(sums, first_value, first_word, work.first_k_tile == 0 ? end_word : 0);
    UNROLL for (int v = 0; v < VALUES; ++v)
      if (v / PASS_VALUES == pass && needed >> v % PASS_VALUES & 1) acc[v] = float(sums[v % PASS_VALUES]);
  }

  // Where a thread's value lies in the tile. A gate's second plane lies to the right of its first.
  DEVICE int m_of(int thread, int v) const { return atom_m(warpgroup, v / ATOM_VALUES) + thread_m(thread) + value_m(v % ATOM_VALUES); }
  DEVICE int n_of(int thread, int v) const { return atom_n(warpgroup, v / ATOM_VALUES) + thread_n(thread) + value_n(v % ATOM_VALUES); }
  DEVICE int n_end() const { return SIBLINGS > 1 ? work.sibling_n : params.n; }

  // The line at `offset` from the corner of the warp's block that starts at value `v`.
  template <Side SIDE> DEVICE Line line(int v, int offset) const {
    const int first = own_thread - lane(), m = m_of(first, v) + offset, n = n_of(first, v) + offset;
    const int operand = IS_A<SIDE> ? 0 : 1 + (PLANES > 1 ? n / TILE_N : work.sibling);
    const int row = IS_A<SIDE> ? min(work.m + m, work.m_end - 1) : min(work.n + n % TILE_N, n_end() - 1);
    const Matrix<const float>& matrix = params.given[operand];
    const int earlier_lines = matrix.batch_stride ? work.batch * (IS_A<SIDE> ? params.m : n_end()) : 0;
    const float* data = &matrix.at(work.batch, row, 0);
    asm("" : "+l"(data));  // or the compiler builds each load's address afresh
    return {data, matrix.col_stride, params.first_lines[operand] + earlier_lines + row};
  }

  // The lines from which this lane feeds the MMAs of a pass: two rows, and then a column for each block.
  DEVICE Line fed_line(int first_value, int i) const {
    return i < 2 ? line<ROWS>(first_value, dmma_row(lane(), i))
                 : line<COLS>(first_value + (i - 2) * BLOCK_VALUES, dmma_col(lane(), 0));
  }
  static constexpr int FED_LINES = 2 + PASS_BLOCKS;

  // This lane's line of the pass that starts at value `v`.
  template <Side SIDE> DEVICE SurveyedLine surveyed(int v) const { return params.lines[line<SIDE>(v, lane() % PASS_LINES<SIDE>).number]; }

  // What the lane has that looked up the line of this thread's `v`th value of a pass.
  template <Side SIDE> DEVICE float of_line_at(float own, int v) const {
    return __shfl_sync(~0u, own, IS_A<SIDE> ? thread_m(lane()) + value_m(v) : thread_n(lane()) + value_n(v));
  }

  // A bit for each value whose lines' masks meet in too few places, unless it is exempt.
  DEVICE u32 with_few_products(int first_value, int first_word, int end_word, u32 exempt) const {
    const SurveyedWord* words[FED_LINES];
    UNROLL for (int i = 0; i < FED_LINES; ++i) words[i] = params.words + i64(fed_line(first_value, i).number) * params.line_words;
    int counts[PASS_VALUES] = {};
    u32 few = (1u << PASS_VALUES) - 1 & ~exempt;
    NO_UNROLL for (int first = first_word; first < end_word && __any_sync(~0u, few); first += COUNT_STEPS * DMMA_K) {
      u32 masks[COUNT_STEPS][FED_LINES];
      UNROLL for (int step = 0; step < COUNT_STEPS; ++step) {
        const int word = first + step * DMMA_K + dmma_k(lane(), 0);
        UNROLL for (int i = 0; i < FED_LINES; ++i) masks[step][i] = word < end_word ? words[i][word].mask : 0;
      }
      UNROLL for (const auto& mask : masks)
        UNROLL for (int i = 0; i < PASS_BLOCKS; ++i) count_common_bits(counts + i * BLOCK_VALUES, mask[0], mask[1], mask[2 + i]);
      UNROLL for (int v = 0; v < PASS_VALUES; ++v) few &= ~(u32(counts[v] >= LEAST_PRODUCTS) << v);
    }
    return few;
  }

  // Words of zeros change no sum's bits, so a sum does not depend on the other lines of its pass.
  DEVICE void multiply(double (&sums)[PASS_VALUES], int first_value, int first_word, int end_word) const {
    Line lines[FED_LINES];
    UNROLL for (int i = 0; i < FED_LINES; ++i) lines[i] = fed_line(first_value, i);
    NO_UNROLL for (int word = first_word; word < end_word; ++word) {
      const int k = word * WORD_K + dmma_k(lane(), 0) * SHARE;
      Share shares[FED_LINES];
      UNROLL for (int i = 0; i < FED_LINES; ++i) shares[i] = load_share(lines[i].data, lines[i].stride, k, params.given_k);
      UNROLL for (int step = 0; step < SHARE; ++step)
        UNROLL for (int i = 0; i < PASS_BLOCKS; ++i)
          dmma(sums + i * BLOCK_VALUES, shares[0].numbers[step], shares[1].numbers[step], shares[2 + i].numbers[step]);
    }
  }

  static DEVICE void dmma(double* d, double upper, double lower, double col) {
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3]) : "d"(upper), "d"(lower), "d"(col));
  }

  // Its words lie as the numbers of `dmma` do.
  static DEVICE void count_common_bits(int* d, u32 upper, u32 lower, u32 col) {
    asm("mma.sync.aligned.m16n8k128.row.col.s32.b1.b1.s32.and.popc {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(upper), "r"(lower), "r"(col));
  }
};

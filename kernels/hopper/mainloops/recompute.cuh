// Replaces accumulators by their sums in fp64, from the operands as they were given: those that are not finite, and
// those of few nonzero products. A warp holds wgmma's accumulators in blocks of 16 x 8, each laid out as an fp64 MMA's.
// A pass takes a few blocks of the same rows.
class Recompute {
 public:
  // Its loads travel while the caller finishes the accumulators.
  DEVICE Recompute(const Params& params, const WorkTile& work, int warpgroup) : params(params), work(work), warpgroup(warpgroup) {
    UNROLL for (int v = 0; v < VALUES; v += PASS_VALUES)
      least_count = min(least_count, min(surveyed<ROWS>(v).count, surveyed<COLS>(v).count));
  }

  DEVICE void mend(Accumulators& acc) {
    float probe = 0;
    UNROLL for (int v = 0; v < VALUES; ++v) probe = fmaf(acc[v], 0, probe);
    if (__all_sync(~0u, is_finite(probe) & !is_sparse(params, least_count))) return;
    // After a shuffle, ptxas cannot work out this thread's indices early, and hold them throughout the main loop.
    own_thread = __shfl_sync(~0u, own_thread, lane());
    if (!__all_sync(~0u, is_finite(probe))) mend_not_finite(acc);
    mend_few_products(acc);
  }

 private:
  static constexpr int PASS_VALUES = PASS_BLOCKS * BLOCK_VALUES, STEPS = 4;  // MMAs along K, whose loads are in flight together
  static_assert(VALUES / PASS_VALUES <= 32, "a word has a bit for each pass");
  static_assert(DMMA_K == QUAD_K, "an MMA is skipped for each zero of a mask");

  enum Side { ROWS, COLS };  // of the atom
  template <Side SIDE> static constexpr bool IS_A = (SIDE == ROWS) != SWAP_AB;
  template <Side SIDE> static constexpr int PASS_LINES = SIDE == ROWS ? BLOCK_ROWS : PASS_BLOCKS * BLOCK_COLS;
  static_assert(PASS_LINES<ROWS> <= 32 && PASS_LINES<COLS> <= 32, "a lane looks up each line of a pass");

  struct Line {  // a row of A, or a column of B
    const float* data;
    i64 stride;
    int number;  // in the survey

    DEVICE float at(int k, int end) const {
      const float number = data[u32(min(k, end - 1)) * stride];
      return k < end ? number : 0;
    }
  };

  struct Surveyed {
    int number;
    u32 count;
  };

  const Params& params;
  const WorkTile& work;
  const int warpgroup;
  u32 own_thread = warpgroup_thread(), least_count = ONLY_ZEROS;

  DEVICE int lane() const { return own_thread % 32; }
  static DEVICE bool is_finite(float x) { return fabsf(x) <= 0x1.FFFFFEp127f; }

  DEVICE void mend_not_finite(Accumulators& acc) const {
    u32 passes = 0;  // what lies outside the output may come of stale shared memory
    UNROLL for (int v = 0; v < VALUES; ++v)
      passes |= u32(!is_finite(acc[v]) && is_inside(own_thread, v)) << v / PASS_VALUES;
    NO_UNROLL for (int pass = 0; pass < VALUES / PASS_VALUES; ++pass) {
      if (!__any_sync(~0u, passes >> pass & 1)) continue;
      const int end = min(work.end_k_tile * TILE_K, params.given_k);
      double sums[PASS_VALUES] = {};
      multiply(sums, pass * PASS_VALUES, work.first_k_tile * TILE_K, end, [](int) { return ~0u; });
      UNROLL for (int v = 0; v < VALUES; ++v)
        if (v / PASS_VALUES == pass && !is_finite(acc[v])) acc[v] = float(sums[v % PASS_VALUES]);
    }
  }

  // Where K is split, the first part takes the whole sum and the others give zero, so that it is rounded only once.
  // What is not finite stays, since a zero times an infinity lies in no mask.
  DEVICE void mend_few_products(Accumulators& acc) const {
    NO_UNROLL for (int pass = 0; pass < VALUES / PASS_VALUES; ++pass) {
      const Surveyed row = surveyed<ROWS>(pass * PASS_VALUES), col = surveyed<COLS>(pass * PASS_VALUES);
      const bool needs_row = make_few_products(params, row.count, __reduce_min_sync(~0u, col.count));
      const bool needs_col = make_few_products(params, col.count, __reduce_min_sync(~0u, row.count));
      if (!__any_sync(~0u, needs_row)) continue;
      double sums[PASS_VALUES] = {};
      multiply(sums, pass * PASS_VALUES, 0, work.first_k_tile == 0 ? params.given_k : 0,
               [&](int k) { return joint_mask<ROWS>(row, needs_row, k) & joint_mask<COLS>(col, needs_col, k); });
      u32 few = 0;
      UNROLL for (int v = 0; v < PASS_VALUES; ++v)
        few |= u32(make_few_products(params, count_at<ROWS>(row, v), count_at<COLS>(col, v))) << v;
      UNROLL for (int v = 0; v < VALUES; ++v)
        if (v / PASS_VALUES == pass && few >> v % PASS_VALUES & 1 && is_finite(acc[v])) acc[v] = float(sums[v % PASS_VALUES]);
    }
  }

  // Where a thread's value lies in the tile. A gate's second plane lies to the right of its first.
  DEVICE int m_of(int thread, int v) const { return atom_m(warpgroup, v / ATOM_VALUES) + thread_m(thread) + value_m(v % ATOM_VALUES); }
  DEVICE int n_of(int thread, int v) const { return atom_n(warpgroup, v / ATOM_VALUES) + thread_n(thread) + value_n(v % ATOM_VALUES); }
  DEVICE int n_end() const { return SIBLINGS > 1 ? work.sibling_n : params.n; }

  DEVICE bool is_inside(int thread, int v) const {
    return work.m + m_of(thread, v) < work.m_end && work.n + n_of(thread, v) % TILE_N < n_end();
  }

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

  // This lane's line of the pass that starts at value `v`.
  template <Side SIDE> DEVICE Surveyed surveyed(int v) const {
    const int number = line<SIDE>(v, lane() % PASS_LINES<SIDE>).number;
    return {number, params.counts[number]};
  }

  // Of the line in which this thread's `v`th value of a pass lies.
  template <Side SIDE> DEVICE u32 count_at(Surveyed own, int v) const {
    return __shfl_sync(~0u, own.count, IS_A<SIDE> ? thread_m(lane()) + value_m(v) : thread_n(lane()) + value_n(v));
  }

  // The quads from `k` on in which any needed line of a pass may have a nonzero.
  template <Side SIDE> DEVICE u32 joint_mask(Surveyed own, bool is_needed, int k) const {
    if (__any_sync(~0u, is_needed && !is_sparse(params, own.count))) return ~0u;
    const u32 needed = __ballot_sync(~0u, is_needed), words = ceil_div(params.given_k, WORD_K);
    const u32* word = params.masks + min(u32(k) / WORD_K, words - 1);
    u32 mask = 0;  // every line's word is loaded, so that no branch parts the loads
    UNROLL for (int i = 0; i < PASS_LINES<SIDE>; ++i) mask |= word[u64(words) * __shfl_sync(~0u, own.number, i)] & -(needed >> i & 1);
    return mask;
  }

  // Adds up the quads that `mask_from(k)` names, in the order of K. Quads of zeros among them change no sum's bits.
  template <class MaskFrom>
  DEVICE void multiply(double (&sums)[PASS_VALUES], int first_value, int begin, int end, MaskFrom mask_from) const {
    NO_UNROLL for (int first_k = begin; first_k < end; first_k += 32 * WORD_K) {
      const int own_k = first_k + lane() * WORD_K;
      u32 mask = mask_from(own_k);  // each lane keeps one word
      Line rows[2], cols[PASS_BLOCKS];
      UNROLL for (int i = 0; i < 2; ++i) rows[i] = line<ROWS>(first_value, dmma_rows_line(lane(), i));
      UNROLL for (int i = 0; i < PASS_BLOCKS; ++i) cols[i] = line<COLS>(first_value + i * BLOCK_VALUES, dmma_cols_line(lane(), 0));
      const auto own_next = [&] { return mask ? own_k + (__ffs(mask) - 1) * QUAD_K : end; };
      NO_UNROLL while (__any_sync(~0u, own_next() < end)) {
        float of_rows[STEPS][2], of_cols[STEPS][PASS_BLOCKS];
        UNROLL for (int step = 0; step < STEPS; ++step) {
          const int k = __reduce_min_sync(~0u, own_next());
          if (k == own_next()) mask &= mask - 1;
          UNROLL for (int i = 0; i < 2; ++i) of_rows[step][i] = rows[i].at(k + dmma_rows_k(lane(), i), end);
          UNROLL for (int i = 0; i < PASS_BLOCKS; ++i) of_cols[step][i] = cols[i].at(k + dmma_cols_k(lane(), 0), end);
        }
        UNROLL for (int step = 0; step < STEPS; ++step)
          UNROLL for (int i = 0; i < PASS_BLOCKS; ++i) dmma(sums + i * BLOCK_VALUES, of_rows[step][0], of_rows[step][1], of_cols[step][i]);
      }
    }
  }

  static DEVICE void dmma(double* d, double upper, double lower, double col) {
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3]) : "d"(upper), "d"(lower), "d"(col));
  }
};

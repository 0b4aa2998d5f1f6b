// Straight from registers: the shortest way out for a small tile.
DEVICE void store_directly(const Narrowed& results, const Round& round, const Matrix<Out>& out) {
  constexpr bool IN_PAIRS = OUT_ALIGNED && Narrowed::PAIRED && value_n(1) == 1;
  const int m = round.m + thread_m(warpgroup_thread()), n = round.n + thread_n(warpgroup_thread());
  const i64 col_stride = OUT_ALIGNED ? 1 : out.col_stride;
  Out* const corner = &out.at(round.layer, m, 0) + n * col_stride;
  UNROLL for (int v = 0; v < ROUND_VALUES; v += IN_PAIRS ? 2 : 1) {
    if (v >= round.values) continue;
    const bool inside = value_m(v) < round.m_end - m && value_n(v) < round.n_end - n;
    Out* const target = corner + value_m(v) * out.row_stride + value_n(v) * col_stride;
    if constexpr (IN_PAIRS) store_if(inside, reinterpret_cast<u32*>(target), results.pairs[v / 2]);
    else store_if(inside, target, results.element(v));
  }
}

// Takes a warpgroup's tiles to the output. The last HELD_ROUNDS of each would wait for a buffer while the tensor cores
// idle, so they stay in registers and leave during the next tile's first steps.
class Writer {
 public:
  DEVICE Writer(const Params& params, int warp, int group) : params(params), group(group), staging(warp) {}

  DEVICE TileInputs fetch_inputs(const Work& work) const { return TileInputs(params, work, group, staging); }

  DEVICE void write(const Accumulators& acc, const Work& work, TileInputs& inputs) {
    if constexpr (STAGED_INPUT >= 0) inputs.wait_for_staged();
    UNROLL for (int index = 0; index < ROUNDS; ++index) {
      const Round round = round_of(work, group, index, params);
      Results results[OUTPUTS];
      inputs.apply_epilogue(results, acc, index, round);
      UNROLL for (int output = 0; output < OUTPUTS; ++output) {
        Narrowed narrowed;
        narrowed.fill(results[output], round);
        if constexpr (DIRECT_STORE) store_directly(narrowed, round, params.out[output]);
        else if (index >= FIRST_HELD) held[index - FIRST_HELD] = narrowed;
        else staging.store(narrowed, round, params.out[output], params.out_maps[output]);
      }
    }
    held_work = work;
    stored = 0;
  }

  // Stores the first `count` held rounds, unless they have left already.
  DEVICE void store_held(int count) {
    if (stored >= min(count, HELD_ROUNDS)) return;
    UNROLL for (int i = 0; i < HELD_ROUNDS; ++i)
      if (stored <= i && i < count)
        staging.store(held[i], round_of(held_work, group, FIRST_HELD + i, params), params.out[0], params.out_maps[0]);
    stored = count;
  }

  DEVICE void finish() {
    store_held(HELD_ROUNDS);
    if constexpr (!DIRECT_STORE) staging.finish();
  }

 private:
  static constexpr int FIRST_HELD = ROUNDS - HELD_ROUNDS;
  const Params& params;
  const int group;
  Staging staging;
  Narrowed held[HELD_ROUNDS + 1];
  Work held_work;
  int stored = HELD_ROUNDS;
};

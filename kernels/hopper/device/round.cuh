// A warpgroup's sums pass through the epilogue and out to memory in rounds, each a ROUND_M x ROUND_N part of an atom.
constexpr int ATOM_ROUNDS = (ATOM_VALUES + ROUND_VALUES - 1) / ROUND_VALUES;
constexpr int ROUNDS = ATOMS / PLANES * ATOM_ROUNDS;

using Results = Result[ROUND_VALUES];

struct Round {
  int layer, m, n;         // where it starts in the output
  int m_end, n_end;        // where the output ends
  int rows, cols, values;  // an atom's last round may be short
  int first_value;         // among the thread's accumulators
};

DEVICE Round round_of(const Work& work, int group, int index, const Params& params) {
  const int atom = index / ATOM_ROUNDS, v = index % ATOM_ROUNDS * ROUND_VALUES;
  return {work.layer, work.m + atom_m(group, atom) + value_m(v), work.n + atom_n(group, atom) + value_n(v),
          work.m_end, params.schedule.n,
          min(ROUND_M, ATOM_M - value_m(v)), min(ROUND_N, ATOM_N - value_n(v)), min(ROUND_VALUES, ATOM_VALUES - v),
          atom * ATOM_VALUES + v};
}

// Asks L2 for the epilogue's inputs, to arrive while the tile is multiplied.
DEVICE void warm_inputs(const Work& work, const Params& params) {
  constexpr int LINE = 32, LINES = (TILE_N + LINE - 1) / LINE;
  NO_UNROLL for (int i = threadIdx.x % TILE_THREADS; i < TILE_M * LINES; i += TILE_THREADS) {
    const int m = work.m + i / LINES, n = work.n + i % LINES * LINE;
    if (m < work.m_end && n < params.schedule.n) prefetch_inputs(params.inputs, work.batch, m, n, i < LINES, i % LINES == 0);
  }
}

// A gated tile's second plane is the second half of the accumulators.
DEVICE void apply_epilogue(Results (&results)[OUTPUTS], const Accumulators& acc, const Round& round, int batch, const Params& params) {
  UNROLL for (int v = 0; v < ROUND_VALUES; ++v) {
    if (v >= round.values) continue;
    if constexpr (PLAIN) {
      results[0][v] = acc[round.first_value + v];
    } else {
      const int m = min(round.m + thread_m(warpgroup_thread()) + value_m(v), round.m_end - 1);
      const int n = min(round.n + thread_n(warpgroup_thread()) + value_n(v), round.n_end - 1);
      Real planes[PLANES], outputs[OUTPUTS];
      UNROLL for (int plane = 0; plane < PLANES; ++plane) planes[plane] = acc[plane * (VALUES / PLANES) + round.first_value + v];
      epilogue(params.inputs, batch, m, n, planes, outputs);
      UNROLL for (int output = 0; output < OUTPUTS; ++output) results[output][v] = outputs[output];
    }
  }
}

// A round's results in the output's type. 16-bit elements lie two to a register.
struct Narrowed {
  static constexpr bool PAIRED = sizeof(Out) == 2;
  u32 pairs[ROUND_VALUES / 2];
  Out elements[ROUND_VALUES];

  DEVICE void fill(const Results& results, const Round& round) {
    UNROLL for (int v = 0; v < ROUND_VALUES; v += PAIRED ? 2 : 1) {
      if (v >= round.values) continue;
      if constexpr (PAIRED) pairs[v / 2] = pack<Out>(results[v], results[v + 1]);
      else elements[v] = narrow<Out>(results[v]);
    }
  }

  template <class T = Out> DEVICE T element(int v) const {
    if constexpr (sizeof(T) == 2) return T{u16(pairs[v / 2] >> v % 2 * 16)};
    else return elements[v];
  }
};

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

// Where this thread's value `v` of a round lies. One past the output's edge is never stored, so it reads the last.
DEVICE int row_of(const Round& round, int v) { return min(round.m + thread_m(warpgroup_thread()) + value_m(v), round.m_end - 1); }
DEVICE int col_of(const Round& round, int v) { return min(round.n + thread_n(warpgroup_thread()) + value_n(v), round.n_end - 1); }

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

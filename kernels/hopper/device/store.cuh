// A warpgroup's sums pass through the epilogue and out to memory in rounds, each a ROUND_M x ROUND_N part of an atom.
using Results = Result[ROUND_VALUES];

struct Round {
  int layer, m, n;   // where it starts in the output
  int m_end, n_end;  // where the output ends
  int rows, cols, values;  // an atom's last round may be short
};

// `sums` are the round's first plane; a gated tile's second plane is the second half of the accumulators.
DEVICE void apply_epilogue(Results (&results)[OUTPUTS], const Acc* sums, const Round& round, int batch, const Params& params) {
  UNROLL for (int v = 0; v < ROUND_VALUES; ++v) {
    if (v >= round.values) continue;
    if constexpr (PLAIN) {
      results[0][v] = sums[v];
    } else {
      const int m = min(round.m + thread_m(warpgroup_thread()) + value_m(v), round.m_end - 1);
      const int n = min(round.n + thread_n(warpgroup_thread()) + value_n(v), round.n_end - 1);
      Real planes[PLANES], outputs[OUTPUTS];
      UNROLL for (int plane = 0; plane < PLANES; ++plane) planes[plane] = sums[plane * (VALUES / PLANES) + v];
      epilogue(params.inputs, batch, m, n, planes, outputs);
      UNROLL for (int output = 0; output < OUTPUTS; ++output) results[output][v] = outputs[output];
    }
  }
}

// Straight from registers: the shortest way out for a small tile.
DEVICE void store_directly(const Results& results, const Round& round, const Matrix<Out>& out) {
  constexpr bool IN_PAIRS = OUT_ALIGNED && sizeof(Out) == 2 && value_n(1) == 1;
  const int m = round.m + thread_m(warpgroup_thread()), n = round.n + thread_n(warpgroup_thread());
  const i64 col_stride = OUT_ALIGNED ? 1 : out.col_stride;
  Out* const corner = &out.at(round.layer, m, 0) + n * col_stride;
  UNROLL for (int v = 0; v < ROUND_VALUES; v += IN_PAIRS ? 2 : 1) {
    if (v >= round.values || m + value_m(v) >= round.m_end || n + value_n(v) >= round.n_end) continue;
    Out* const target = corner + value_m(v) * out.row_stride + value_n(v) * col_stride;
    if constexpr (IN_PAIRS) *reinterpret_cast<u32*>(target) = pack<Out>(results[v], results[v + 1]);
    else *target = narrow<Out>(results[v]);
  }
}

// Through a warpgroup's buffers in shared memory, from which TMA or coalesced stores take whole rows.
class Staging {
 public:
  DEVICE explicit Staging(int consumer) : consumer(consumer) {}

  DEVICE void store(const Results& results, const Round& round, const Matrix<Out>& out, const TensorMap& map) {
    const int buffer = STAGING_AT + (consumer * BUFFERS + turn) * BUFFER_BYTES;
    turn = turn + 1 == BUFFERS ? 0 : turn + 1;
    if (issues_stores()) wait_for_stores<BUFFERS - 1>();
    sync_warpgroup(consumer);
    fill(buffer, results, round);
    if constexpr (OUT_ALIGNED) show_writes_to_tma();
    sync_warpgroup(consumer);
    if (!OUT_ALIGNED || (GROUPED && round.m + round.rows > round.m_end)) copy_out(buffer, round, out);
    else if (issues_stores()) store_boxes(buffer, round, map);
    if (issues_stores()) commit_stores();
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void finish() const {
    if (issues_stores()) wait_for_stores<0>();
  }

 private:
  const int consumer;
  int turn = 0;

  static DEVICE bool issues_stores() { return OUT_ALIGNED && warpgroup_thread() == 0; }

  static DEVICE int place(int buffer, int m, int n) { return buffer + staging_swizzle(staging_offset(m, n)); }
  static DEVICE Out& element(int buffer, int m, int n) { return *reinterpret_cast<Out*>(shared_memory + place(buffer, m, n)); }

  static DEVICE void fill(int buffer, const Results& results, const Round& round) {
    const int thread = warpgroup_thread();
    if constexpr (sizeof(Out) == 2) {
      const auto pair = [&](int v) { return pack<Out>(results[v], results[v + 1]); };
      UNROLL for (int v = 0; v < ROUND_VALUES; v += 8) {
        const u32 row = shared_address(place(buffer, copy_m(thread) + value_m(v), copy_n(thread) + value_n(v)));
        if (v + 8 <= round.values) store_matrices<SWAP>(row, pair(v), pair(v + 2), pair(v + 4), pair(v + 6));
        else if (v < round.values) store_matrices<SWAP>(row, pair(v), pair(v + 2));
      }
    } else {
      UNROLL for (int v = 0; v < ROUND_VALUES; ++v)
        if (v < round.values)
          element(buffer, thread_m(thread) + value_m(v), thread_n(thread) + value_n(v)) = narrow<Out>(results[v]);
    }
  }

  static DEVICE void store_boxes(int buffer, const Round& round, const TensorMap& map) {
    UNROLL for (int m = 0; m < ROUND_M; m += BOX_M)
      UNROLL for (int n = 0; n < ROUND_N; n += BOX_N)
        if (m < round.rows && n < round.cols)
          tma_store(shared_address(buffer + staging_offset(m, n)), map, round.n + n, round.m + m, round.layer);
  }

  // For what TMA cannot write: unaligned rows, and a round that crosses the end of its group.
  static DEVICE void copy_out(int buffer, const Round& round, const Matrix<Out>& out) {
    constexpr int LANES = ROUND_N > 32 ? 64 : 32, ROWS_AT_ONCE = 128 / LANES;
    const int n = warpgroup_thread() % LANES, first = warpgroup_thread() / LANES;
    if (n >= min(round.cols, round.n_end - round.n)) return;
    const int rows = min(round.rows, round.m_end - round.m);
    Out* target = &out.at(round.layer, round.m + first, round.n + n);
    _Pragma("unroll 4") for (int m = first; m < rows; m += ROWS_AT_ONCE, target += ROWS_AT_ONCE * out.row_stride)
      *target = element(buffer, m, n);
  }
};

DEVICE void store_tile(const Accumulators& acc, const Work& work, int group, Staging& staging, const Params& params) {
  UNROLL for (int atom = 0; atom < ATOMS / PLANES; ++atom) {
    UNROLL for (int v = 0; v < ATOM_VALUES; v += ROUND_VALUES) {
      const Round round = {work.layer, work.m + atom_m(group, atom) + value_m(v), work.n + atom_n(group, atom) + value_n(v),
                           work.m_end, params.schedule.n,
                           min(ROUND_M, ATOM_M - value_m(v)), min(ROUND_N, ATOM_N - value_n(v)), min(ROUND_VALUES, ATOM_VALUES - v)};
      Results results[OUTPUTS];
      apply_epilogue(results, acc + atom * ATOM_VALUES + v, round, work.batch, params);
      UNROLL for (int output = 0; output < OUTPUTS; ++output) {
        if constexpr (DIRECT_STORE) store_directly(results[output], round, params.out[output]);
        else staging.store(results[output], round, params.out[output], params.out_maps[output]);
      }
    }
  }
}

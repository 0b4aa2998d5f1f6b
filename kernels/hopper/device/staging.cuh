// A warpgroup's buffers in shared memory, from which TMA or coalesced stores take whole rows.
class Staging {
 public:
  DEVICE explicit Staging(int warp) : consumer(warp / 4), leads(OUT_ALIGNED && warp % 4 == 0) {}

  DEVICE void store(const Narrowed& results, const Round& round, const Matrix<Out>& out, const TensorMap& map) {
    const int buffer = STAGING_AT + (consumer * BUFFERS + turn) * BUFFER_BYTES;
    turn = turn + 1 == BUFFERS ? 0 : turn + 1;
    if (leads) wait_for_stores<BUFFERS - 1>();
    sync_warpgroup(consumer);
    fill(buffer, results, round);
    if constexpr (OUT_ALIGNED) show_writes_to_tma();
    sync_warpgroup(consumer);
    if (!OUT_ALIGNED || (GROUPED && round.m + round.rows > round.m_end)) copy_out(buffer, round, out);
    else if (leads && elect_one_lane()) store_boxes(buffer, round, map);
    if (leads) commit_stores();
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void finish() const {
    if (leads) wait_for_stores<0>();
  }

 private:
  const int consumer;
  const bool leads;  // this warp issues the warpgroup's stores
  int turn = 0;

  static DEVICE int place(int buffer, int m, int n) { return buffer + staging_swizzle(staging_offset(m, n)); }
  static DEVICE Out& element(int buffer, int m, int n) { return *reinterpret_cast<Out*>(shared_memory + place(buffer, m, n)); }

  static DEVICE void fill(int buffer, const Narrowed& results, const Round& round) {
    const int thread = warpgroup_thread();
    if constexpr (Narrowed::PAIRED) {
      UNROLL for (int v = 0; v < ROUND_VALUES; v += 8) {
        const u32 row = shared_address(place(buffer, copy_m(thread) + value_m(v), copy_n(thread) + value_n(v)));
        const u32* pairs = results.pairs + v / 2;
        if (v + 8 <= round.values) store_matrices<SWAP>(row, pairs[0], pairs[1], pairs[2], pairs[3]);
        else if (v < round.values) store_matrices<SWAP>(row, pairs[0], pairs[1]);
      }
    } else {
      UNROLL for (int v = 0; v < ROUND_VALUES; ++v)
        if (v < round.values) element(buffer, thread_m(thread) + value_m(v), thread_n(thread) + value_n(v)) = results.element(v);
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
    const int rows = n < min(round.cols, round.n_end - round.n) ? min(round.rows, round.m_end - round.m) : 0;
    Out* target = &out.at(round.layer, round.m + first, round.n + n);
    _Pragma("unroll 8") for (int m = 0; m < ROUND_M; m += ROWS_AT_ONCE, target += ROWS_AT_ONCE * out.row_stride)
      store_if(first + m < rows, target, element(buffer, first + m, n % ROUND_N));
  }
};

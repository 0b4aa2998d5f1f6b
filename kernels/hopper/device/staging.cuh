// A warpgroup's buffers in shared memory, from which TMA or coalesced stores take whole rows.
class Staging {
 public:
  DEVICE explicit Staging(int warp) : consumer(warp / 4), leads(OUT_ALIGNED && warp % 4 == 0) {}

  DEVICE void store(const Narrowed& results, const Round& round, const Matrix<Out>& out, const TensorMap& map) {
    const int buffer = buffer_at(turn);
    turn = turn + 1 == BUFFERS ? 0 : turn + 1;
    if constexpr (STAGED_INPUT < 0) vacate<BUFFERS - 1>();  // else each warp overwrites only the input that it has read
    fill(buffer, results, round);
    if constexpr (OUT_ALIGNED) show_writes_to_tma();
    sync_warpgroup(consumer);
    if (!OUT_ALIGNED || (GROUPED && round.m + round.rows > round.m_end)) copy_out(buffer, round, out);
    else if (leads && elect_one_lane()) store_boxes(buffer, round, map);
    if (leads) commit_stores();
  }

  // Returns once the stores have left all buffers but the newest.
  template <int NEWEST> DEVICE void vacate() const {
    if (leads) wait_for_stores<NEWEST>();
    sync_warpgroup(consumer);
  }

  // Starts to copy a round of an input matrix into the buffer through which that round's results will leave.
  template <class Input> DEVICE void copy_in(int index, const Round& round, const Input& input, int batch) const {
    constexpr int VECTOR = 16 / sizeof(Out), ROW_VECTORS = ROUND_N / VECTOR;
    const int rows = min(round.rows, round.m_end - round.m), cols = min(round.cols, round.n_end - round.n);
    const auto source = [&](int m, int n) { return reinterpret_cast<const Out*>(input.address(batch, round.m + m, round.n + n)); };
    if (input.has_vectors()) {
      UNROLL for (int first = 0; first < ROUND_M * ROW_VECTORS; first += 128) {
        const int i = first + warpgroup_thread(), m = i / ROW_VECTORS, n = i % ROW_VECTORS * VECTOR;
        if (m < rows && n < cols) copy_vector(shared_address(place(buffer_at(index), m, n)), source(m, n));
      }
    } else if (rows > 0 && cols > 0) {
      _Pragma("unroll 4") for (int i = warpgroup_thread(); i < ROUND_M * ROUND_N; i += 128) {
        const int m = i / ROUND_N, n = i % ROUND_N;
        element(buffer_at(index), m, n) = *source(min(m, rows - 1), min(n, cols - 1));
      }
    }
  }

  DEVICE void wait_for_input() const {
    wait_for_copies();
    sync_warpgroup(consumer);
  }

  DEVICE void read_input(Narrowed& elements, int index, const Round& round) const {
    UNROLL for (int v = 0; v < ROUND_VALUES; v += 8) {
      const u32 row = matrix_row(buffer_at(index), v);
      u32* pairs = elements.pairs + v / 2;
      if (v + 8 <= round.values) load_matrices<SWAP>(row, pairs[0], pairs[1], pairs[2], pairs[3]);
      else if (v < round.values) load_matrices<SWAP>(row, pairs[0], pairs[1]);
    }
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void finish() const {
    if (leads) wait_for_stores<0>();
  }

 private:
  const int consumer;
  const bool leads;  // this warp issues the warpgroup's stores
  int turn = 0;

  DEVICE int buffer_at(int index) const { return STAGING_AT + (consumer * BUFFERS + index) * BUFFER_BYTES; }
  static DEVICE int place(int buffer, int m, int n) { return buffer + staging_swizzle(staging_offset(m, n)); }
  static DEVICE Out& element(int buffer, int m, int n) { return *reinterpret_cast<Out*>(shared_memory + place(buffer, m, n)); }

  // The row that this thread names to stmatrix and ldmatrix, for the values from `v` on.
  static DEVICE u32 matrix_row(int buffer, int v) {
    return shared_address(place(buffer, copy_m(warpgroup_thread()) + value_m(v), copy_n(warpgroup_thread()) + value_n(v)));
  }

  static DEVICE void fill(int buffer, const Narrowed& results, const Round& round) {
    const int thread = warpgroup_thread();
    if constexpr (Narrowed::PAIRED) {
      UNROLL for (int v = 0; v < ROUND_VALUES; v += 8) {
        const u32 row = matrix_row(buffer, v);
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

// Each warp copies its own part of an input matrix into a ring of slots in shared memory, DEPTH subtiles ahead of the
// program. The rest of the tile waits in L2.
template <class Input> class StagedLoad : public EpilogueOp {
  using Tensor = typename Input::Tensor;
  using Element = typename Tensor::Element;
  static constexpr int DEPTH = Input::DEPTH, SLOT_M = Input::SLOT_M, SLOT_N = Input::SLOT_N;
  static constexpr int SLOT_BYTES = SLOT_M * SLOT_N * sizeof(Element), VECTOR = 16 / sizeof(Element);

  const int warp;
  OutFragment<Element> fragment;

  // Of this lane's first vector in the tile. The others lie constant distances away, which keeps a copy short.
  const u8* row_address;
  int col, rows_left;
  bool has_vectors;

 public:
  DEVICE StagedLoad(const Params& params, const WorkTile& work, int warp, int warpgroup)
      : EpilogueOp(params, work, warp, warpgroup), warp(warp) {}

  DEVICE void begin_tile() {
    wait_for_copies();  // of a tile whose result another warp owned
    locate();
    UNROLL for (int index = 0; index < DEPTH; ++index) copy(index);
  }

  // The warps prefetch at different times, since all at once they would hold up the operands.
  DEVICE void after_k_tile(int k_tile, bool owns_result) {
    const u32 k_tiles = work.end_k_tile - work.first_k_tile;
    if (DEPTH < SUBTILES && k_tile == work.first_k_tile + (warp % TILE_WARPS + 1) * k_tiles / (TILE_WARPS + 2)) prefetch();
  }

  DEVICE void begin_subtiles() {
    locate();  // again, so that it takes no registers from the main loop
    wait_for_copies();
  }

  // Every staged input commits one group of copies for each subtile.
  DEVICE void begin_subtile(int index, const Subtile& subtile) {
    if (index >= DEPTH) cp_async_wait<DEPTH * Input::STAGED_INPUTS - 1>(), __syncwarp();
    if constexpr (OutFragment<Element>::PAIRED) {
      UNROLL for (int v = 0; v < SUBTILE_VALUES; v += 8) {
        const u32 row = shared_address(place(index, copy_m(lane()), copy_n(lane()), value_m(v), value_n(v)));
        u32* pairs = fragment.pairs + v / 2;
        if (v + 8 <= SUBTILE_VALUES) ldmatrix<SWAP_AB>(row, pairs[0], pairs[1], pairs[2], pairs[3]);
        else ldmatrix<SWAP_AB>(row, pairs[0], pairs[1]);
      }
    } else {
      UNROLL for (int v = 0; v < SUBTILE_VALUES; ++v)
        fragment.elements[v] = element(place(index, thread_m(lane()), thread_n(lane()), value_m(v), value_n(v)));
    }
    __syncwarp();
    if (index + DEPTH < SUBTILES) copy(index + DEPTH);
    cp_async_commit();
  }

  DEVICE Element read(const Tensor&, const Subtile&, int v) const { return fragment.element(v); }

  DEVICE void finish() { wait_for_copies(); }

 private:
  static DEVICE Element& element(int place) { return *reinterpret_cast<Element*>(shared_memory + place); }
  static DEVICE int offset(int m, int n) { return Input::swizzle((m * SLOT_N + n) * sizeof(Element)); }

  // The lane's and the constant part have no bit in common, so each is swizzled by itself.
  DEVICE int place(int index, int lane_m, int lane_n, int m, int n) const {
    return Input::at() + (warp * DEPTH + index % DEPTH) * SLOT_BYTES + (offset(lane_m, lane_n) ^ offset(m, n));
  }

  static DEVICE void wait_for_copies() {
    cp_async_wait_all();
    __syncwarp();
  }

  DEVICE void locate() {
    const Tensor tensor = Input::of(params, work);
    const Subtile first = subtile_of(work, 0);
    const u32 thread = afresh(warpgroup_thread()), lane = thread % 32;
    const int row = first.m + thread_m(thread - lane) + lane * VECTOR / SLOT_N;
    row_address = reinterpret_cast<const u8*>(tensor.address(work.batch, row, 0));
    col = first.n + thread_n(thread - lane) + lane * VECTOR % SLOT_N;
    rows_left = first.m_end - row;
    has_vectors = tensor.has_vectors() && (first.n | first.n_end | ATOM_N) % VECTOR == 0;
  }

  // What lies past an edge is left as it was, since no result depends on it.
  DEVICE void copy(int index) const {
    const Tensor tensor = Input::of(params, work);
    const Subtile first = subtile_of(work, 0), subtile = subtile_of(work, index);
    const u32 lane_m = lane() * u32(VECTOR) / SLOT_N, lane_n = lane() * u32(VECTOR) % SLOT_N;
    const int top = subtile.m - first.m, n = col + (subtile.n - first.n);
    constexpr int TURN_ROWS = 32 * VECTOR / SLOT_N;
    if (has_vectors) {
      UNROLL for (int m = 0; m < SLOT_M; m += TURN_ROWS) {
        const u8* source = row_address + (top + m) * tensor.row_stride_bytes + Tensor::wrapped(n) * sizeof(Element);
        cp_async_16_if(top + m < rows_left && n < first.n_end, shared_address(place(index, lane_m, lane_n, m, 0)), source);
      }
    } else {
      NO_UNROLL for (u32 i = 0; i < SLOT_M / TURN_ROWS * VECTOR; ++i) {
        const int m = i / VECTOR * TURN_ROWS, in_vector = i % VECTOR;
        if (top + m < rows_left && n + in_vector < first.n_end)
          element(place(index, lane_m, lane_n, m, in_vector)) = tensor.load(work.batch, first.m_end - rows_left + top + m, n + in_vector);
      }
    }
  }

  DEVICE void prefetch() const {
    constexpr int LINE = 128 / sizeof(Element), LINES = (TILE_N + LINE - 1) / LINE;
    const Tensor tensor = Input::of(params, work);
    const int n_end = subtile_of(work, 0).n_end;
    NO_UNROLL for (u32 i = u32(afresh(int(threadIdx.x))) % TILE_THREADS; i < TILE_M * LINES; i += TILE_THREADS) {
      const int m = work.m + i / LINES, n = work.n + i % LINES * LINE;
      if (m < work.m_end && n < n_end) tensor.prefetch(work.batch, m, n);
    }
  }
};

// Each warp copies its own part of an input matrix into a ring of slots in shared memory, DEPTH subtiles ahead of the
// program. The rest of the tile waits in L2.
template <class Input> class StagedLoad : public EpilogueOp {
  using Tensor = typename Input::Tensor;
  using Element = typename Tensor::Element;
  static constexpr int DEPTH = Input::DEPTH, SLOT_M = Input::SLOT_M, SLOT_N = Input::SLOT_N;
  static constexpr int SLOT_BYTES = SLOT_M * SLOT_N * sizeof(Element), VECTOR = 16 / sizeof(Element);

  const int warp, ring;

 public:
  DEVICE StagedLoad(const Params& params, const WorkTile& work, int warp, int warpgroup)
      : EpilogueOp(params, work, warp, warpgroup), warp(warp), ring(Input::at() + warp * DEPTH * SLOT_BYTES) {}

  DEVICE void begin_tile() {
    wait_for_copies();  // of a tile whose result another warp owned
    NO_UNROLL for (int index = 0; index < DEPTH; ++index) copy(index);
    if constexpr (!Input::SPREAD) prefetch();
  }

  // The warps prefetch at different times, since all at once they would hold up the operands.
  DEVICE void after_k_tile(int k_tile, bool owns_result) {
    const u32 k_tiles = work.end_k_tile - work.first_k_tile;
    if (Input::SPREAD && k_tile == work.first_k_tile + (warp % TILE_WARPS + 1) * k_tiles / (TILE_WARPS + 2)) prefetch();
  }

  DEVICE void begin_subtiles() { wait_for_copies(); }

  // Every staged input commits one group of copies for each subtile.
  DEVICE void begin_subtile(int index, const Subtile& subtile) {
    slot = slot_at(index);
    if (index < DEPTH) return;
    cp_async_wait<(DEPTH - 1) * Input::STAGED_INPUTS>();
    __syncwarp();
  }

  // A lane's and a value's offsets have no bit in common, so each is swizzled by itself, and most of the sum is a constant.
  DEVICE Element read(const Tensor&, const Subtile&, int v) const {
    const int of_lane = offset(thread_m(lane()), thread_n(lane())), of_value = offset(value_m(v), value_n(v));
    const int found = (of_lane ^ (of_value & Input::SWIZZLED_BITS)) + (of_value & ~Input::SWIZZLED_BITS);
    return *reinterpret_cast<const Element*>(shared_memory + slot + found);
  }

  DEVICE void store(int index, const Subtile& subtile, const Results (&results)[OUTPUTS]) {
    __syncwarp();
    if (index + DEPTH < SUBTILES) copy(index + DEPTH);
    cp_async_commit();
  }

  DEVICE void finish() { wait_for_copies(); }

 private:
  int slot;  // of the current subtile

  DEVICE int slot_at(int index) const { return ring + index % DEPTH * SLOT_BYTES; }
  static DEVICE int offset(int m, int n) { return Input::swizzle((m * SLOT_N + n) * sizeof(Element)); }

  static DEVICE void wait_for_copies() {
    cp_async_wait_all();
    __syncwarp();
  }

  DEVICE void prefetch() const {
    if constexpr (DEPTH < SUBTILES && Input::PREFETCH_BYTES > 0) {
      constexpr int LINE = Input::PREFETCH_BYTES / sizeof(Element), LINES = (TILE_N + LINE - 1) / LINE;
      const Tensor tensor = Input::of(params, work);
      const int n_end = subtile_of(work, 0).n_end;
      NO_UNROLL for (u32 i = u32(afresh(int(threadIdx.x))) % TILE_THREADS; i < TILE_M * LINES; i += TILE_THREADS) {
        const int m = work.m + i / LINES, n = work.n + i % LINES * LINE;
        if (m < work.m_end && n < n_end) tensor.prefetch(work.batch, m, n);
      }
    }
  }

  // What lies past an edge is left as it was, since no result depends on it.
  DEVICE void copy(int index) const {
    const Tensor tensor = Input::of(params, work);
    const Subtile subtile = subtile_of(work, index);
    const u32 thread = afresh(warpgroup_thread()), lane = thread % 32;
    const int top = subtile.m + thread_m(thread - lane), left = subtile.n + thread_n(thread - lane);
    const int rows = min(SLOT_M, subtile.m_end - top), cols = min(SLOT_N, subtile.n_end - left);
    if (tensor.has_vectors() && (left | cols) % VECTOR == 0) {
      UNROLL for (int first = 0; first < SLOT_M * SLOT_N; first += 32 * VECTOR) {
        const u32 i = first + lane * VECTOR;
        const int m = i / SLOT_N, n = i % SLOT_N;
        if (m < rows && n < cols) cp_async_16(shared_address(slot_at(index) + offset(m, n)), tensor.address(work.batch, top + m, left + n));
      }
    } else {
      NO_UNROLL for (u32 i = lane; i < SLOT_M * SLOT_N; i += 32) {
        const int m = i / SLOT_N, n = i % SLOT_N;
        Element& target = *reinterpret_cast<Element*>(shared_memory + slot_at(index) + offset(m, n));
        if (m < rows && n < cols) target = tensor.load(work.batch, top + m, left + n);
      }
    }
  }
};

// Copies each subtile of a 16-bit input matrix into the output buffer through which that subtile's results will leave.
template <class Input> class SmemLoad : public EpilogueOp {
  using Tensor = typename Input::Tensor;
  static_assert(BUFFERS_HOLD_INPUT && BUFFERS == SUBTILES && sizeof(typename Tensor::Element) == sizeof(Out));

  const OutBuffers buffers;
  int copied;  // subtiles
  OutFragment<Out> fragment;

 public:
  DEVICE SmemLoad(const Params& params, const WorkTile& work, int warp, int warpgroup)
      : EpilogueOp(params, work, warp, warpgroup), buffers(warp) {}

  DEVICE void begin_tile() { copied = 0; }

  // The copies are spread over the middle of K: all at once, they would hold up the operands.
  DEVICE void after_k_tile(int k_tile, bool owns_result) {
    if (!owns_result) return;
    const int done = k_tile - work.first_k_tile, k_tiles = work.end_k_tile - work.first_k_tile;
    if (copied < SUBTILES && u32(done) * (SUBTILES + 2) >= u32(copied + 1) * k_tiles) copy_next();
  }

  DEVICE void begin_subtiles() {
    NO_UNROLL while (copied < SUBTILES) copy_next();
    cp_async_wait_all();
    warpgroup_sync(buffers.owner);
  }

  DEVICE void begin_subtile(int index, const Subtile& subtile) {
    UNROLL for (int v = 0; v < SUBTILE_VALUES; v += 8) {
      const u32 row = OutBuffers::matrix_row<Out>(buffers.at(index), v);
      u32* pairs = fragment.pairs + v / 2;
      if (v + 8 <= subtile.values) ldmatrix<SWAP_AB>(row, pairs[0], pairs[1], pairs[2], pairs[3]);
      else if (v < subtile.values) ldmatrix<SWAP_AB>(row, pairs[0], pairs[1]);
    }
  }

  DEVICE auto read(const Tensor&, const Subtile&, int v) const { return fragment.template element<typename Tensor::Element>(v); }

 private:
  DEVICE void copy_next() {
    constexpr int VECTOR = 16 / sizeof(Out), ROW_VECTORS = SUBTILE_N / VECTOR;
    if (copied == 0) buffers.wait_until_free<0>();
    const Tensor tensor = Input::of(params, work);
    const Subtile subtile = subtile_of(work, copied);
    const int rows = min(subtile.rows, subtile.m_end - subtile.m), cols = min(subtile.cols, subtile.n_end - subtile.n);
    const auto source = [&](int m, int n) {
      return reinterpret_cast<const Out*>(tensor.address(work.batch, subtile.m + m, subtile.n + n));
    };
    if (tensor.has_vectors()) {
      UNROLL for (int first = 0; first < SUBTILE_M * ROW_VECTORS; first += 128) {
        const int i = first + warpgroup_thread(), m = i / ROW_VECTORS, n = i % ROW_VECTORS * VECTOR;
        if (m < rows && n < cols) cp_async_16(shared_address(OutBuffers::place<Out>(buffers.at(copied), m, n)), source(m, n));
      }
    } else if (rows > 0 && cols > 0) {
      _Pragma("unroll 4") for (int i = warpgroup_thread(); i < SUBTILE_M * SUBTILE_N; i += 128) {
        const int m = i / SUBTILE_N, n = i % SUBTILE_N;
        OutBuffers::element<Out>(buffers.at(copied), m, n) = *source(min(m, rows - 1), min(n, cols - 1));
      }
    }
    ++copied;
  }
};

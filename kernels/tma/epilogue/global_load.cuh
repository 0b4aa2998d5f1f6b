// Prefetches a tile of an input as far as L2, and loads each element when the program needs it.
template <class Input> struct GlobalLoad : EpilogueOp {
  using Tensor = typename Input::Tensor;
  using EpilogueOp::EpilogueOp;

  DEVICE void begin_tile() {
    constexpr int LINE = 32, LINES = Tensor::VARIES_ALONG_N ? (TILE_N + LINE - 1) / LINE : 1;
    constexpr int ROWS = Tensor::VARIES_ALONG_M ? TILE_M : 1;
    const Tensor tensor = Input::of(params, work);
    NO_UNROLL for (int i = threadIdx.x % TILE_THREADS; i < ROWS * LINES; i += TILE_THREADS) {
      const int m = work.m + i / LINES, n = work.n + i % LINES * LINE;
      if (m < work.m_end && n < (SIBLINGS > 1 ? work.sibling_n : params.n)) tensor.prefetch(work.batch, m, n);
    }
  }

  DEVICE auto read(const Tensor& tensor, const Subtile& subtile, int v) const {
    return tensor.load(work.batch, subtile.row(v), subtile.col(v));
  }
};

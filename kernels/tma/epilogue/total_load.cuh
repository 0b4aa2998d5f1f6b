// Adds up the partial sums of each of a tile's rows while the first stages fill. One warp takes a whole row, so the order
// of the additions is the same in every config.
template <class Input> class TotalLoad : public EpilogueOp {
  using Tensor = typename Input::Tensor;
  static constexpr int WARP_ROWS = (TILE_M + TILE_WARPS - 1) / TILE_WARPS;
  static constexpr int ROWS = WARP_ROWS < Input::MOST_ROWS ? WARP_ROWS : Input::MOST_ROWS;

  const int warp;  // among the consumers'

 public:
  DEVICE TotalLoad(const Params& params, const WorkTile& work, int warp, int warpgroup)
      : EpilogueOp(params, work, warp, warpgroup), warp(warp) {}

  DEVICE void begin_tile() {
    tile_sync();  // every warp has read the totals of the tile before
    NO_UNROLL for (int first = warp % TILE_WARPS; first < TILE_M; first += ROWS * TILE_WARPS) add_up_rows(first);
    tile_sync();
  }

  DEVICE Real read(const Tensor&, const Subtile& subtile, int v) const {
    return total(subtile.m - work.m + thread_m(warpgroup_thread()) + value_m(v));
  }

 private:
  DEVICE Real& total(int row) const {
    return reinterpret_cast<Real*>(shared_memory + Input::at())[warp / TILE_WARPS * TILE_M + row];
  }

  DEVICE void tile_sync() const {
    if constexpr (TILE_WARPS == 4) warpgroup_sync(warp / 4);
    else asm volatile("bar.sync %0, %1;" :: "n"(CONSUMERS + 1), "n"(TILE_THREADS) : "memory");
  }

  // The loads of a turn are all in flight together, since the tile waits for them.
  DEVICE void add_up_rows(int first) {
    constexpr int DEPTH = Input::DEPTH;
    const Tensor tensor = Input::of(params, work);
    const int rows = min(TILE_M, work.m_end - work.m), cols = Input::cols(params);
    Real sums[ROWS] = {};
    NO_UNROLL for (int first_col = 0; first_col < cols && first < rows; first_col += 32 * DEPTH) {
      const int col = first_col + afresh(lane());
      typename Tensor::Element terms[DEPTH][ROWS];
      UNROLL for (int i = 0; i < DEPTH; ++i)
        UNROLL for (int r = 0; r < ROWS; ++r)
          terms[i][r] = tensor.load(work.batch, work.m + min(first + r * TILE_WARPS, rows - 1), min(col + 32 * i, cols - 1));
      UNROLL for (int i = 0; i < DEPTH; ++i)
        UNROLL for (int r = 0; r < ROWS; ++r) sums[r] += col + 32 * i < cols ? Real(widen(terms[i][r])) : 0;
    }
    UNROLL for (int r = 0; r < ROWS; ++r) {
      UNROLL for (int bit = 1; bit < 32; bit *= 2) sums[r] += __shfl_xor_sync(~0u, sums[r], bit);
      if (lane() == 0 && first + r * TILE_WARPS < TILE_M) total(first + r * TILE_WARPS) = sums[r];
    }
  }
};

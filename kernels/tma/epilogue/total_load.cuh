// Adds up the partial sums of each of a tile's rows. One warp takes a whole row, in one order whatever the config.
// A turn's loads are all in flight together. Where registers allow, the last turn's arrive during the main loop.
template <class Input> class TotalLoad : public EpilogueOp {
  using Tensor = typename Input::Tensor;
  static constexpr int ROWS = Input::ROWS, TURN_COLS = Input::TURN_COLS, QUAD = 4, DEPTH = TURN_COLS / (32 * QUAD);
  struct alignas(QUAD * sizeof(typename Tensor::Element)) Quad { typename Tensor::Element terms[QUAD]; };

  const int warp;  // among the consumers'
  Quad quads[ROWS][DEPTH];
  Real sums[ROWS];

 public:
  DEVICE TotalLoad(const Params& params, const WorkTile& work, int warp, int warpgroup)
      : EpilogueOp(params, work, warp, warpgroup), warp(warp) {}

  // Rows are taken from the back, so that the last turn's are known at compile time.
  DEVICE void begin_tile() {
    tile_sync();  // every warp has read the totals of the tile before
    const int rows = min(TILE_M, work.m_end - work.m), cols = Input::cols(params);
    int first_row = max(rows - 1, 0) / (ROWS * TILE_WARPS) * (ROWS * TILE_WARPS), first_col = 0;
    UNROLL for (Real& sum : sums) sum = 0;
    NO_UNROLL while (true) {
      load(first_row, first_col, rows, cols);
      first_col += TURN_COLS;
      if (first_row == 0 && first_col >= cols) break;
      add();
      if (first_col >= cols) publish(first_row), first_row -= ROWS * TILE_WARPS, first_col = 0;
    }
    if constexpr (!Input::DEFERS) end_last_turn();
  }

  DEVICE void after_main_loop() {
    if constexpr (Input::DEFERS) end_last_turn();
  }

  DEVICE Real read(const Tensor&, const Subtile& subtile, int v) const {
    const int row = subtile.m - work.m + thread_m(warpgroup_thread()) + value_m(v);
    return total(ROLLED && ATOM_VALUES % SUBTILE_VALUES ? min(row, TILE_M - 1) : row);
  }

 private:
  DEVICE Real& total(int row) const {
    return reinterpret_cast<Real*>(shared_memory + Input::at())[warp / TILE_WARPS * TILE_M + row];
  }

  DEVICE int own_row(int first_row, int r) const { return first_row + r * TILE_WARPS + warp % TILE_WARPS; }

  DEVICE void tile_sync() const {
    if constexpr (TILE_WARPS == 4) warpgroup_sync(warp / 4);
    else asm volatile("bar.sync %0, %1;" :: "n"(CONSUMERS + 1), "n"(TILE_THREADS) : "memory");
  }

  // Terms that do not lie in whole quads are added here, one by one.
  DEVICE void load(int first_row, int first_col, int rows, int cols) {
    const Tensor tensor = Input::of(params, work);
    const int col = first_col + afresh(lane()) * QUAD;
    const bool has_quads = tensor.has_vectors() && cols % QUAD == 0;
    UNROLL for (int r = 0; r < ROWS; ++r) {
      const int row = own_row(first_row, r);
      const Quad* own = reinterpret_cast<const Quad*>(tensor.address(work.batch, work.m + row, 0)) + col / QUAD;
      UNROLL for (int i = 0; i < DEPTH; ++i) {
        quads[r][i] = {};
        if (has_quads && row < rows && col + i * 32 * QUAD < cols) quads[r][i] = own[32 * i];
      }
    }
    if (has_quads) return;
    NO_UNROLL for (int i = 0; i < DEPTH * QUAD; ++i) {
      const int own_col = col + i / QUAD * 32 * QUAD + i % QUAD;
      UNROLL for (int r = 0; r < ROWS; ++r)
        if (own_row(first_row, r) < rows && own_col < cols)
          sums[r] += Real(widen(tensor.load(work.batch, work.m + own_row(first_row, r), own_col)));
    }
  }

  DEVICE void add() {
    UNROLL for (int r = 0; r < ROWS; ++r)
      UNROLL for (int i = 0; i < DEPTH * QUAD; ++i) sums[r] += Real(widen(quads[r][i / QUAD].terms[i % QUAD]));
  }

  DEVICE void publish(int first_row) {
    UNROLL for (int bit = 1; bit < 32; bit *= 2)
      UNROLL for (Real& sum : sums) sum += __shfl_xor_sync(~0u, sum, bit);
    UNROLL for (int r = 0; r < ROWS; ++r) {
      if (lane() == 0 && own_row(first_row, r) < TILE_M) total(own_row(first_row, r)) = sums[r];
      sums[r] = 0;
    }
  }

  DEVICE void end_last_turn() {
    add();
    publish(0);
    tile_sync();
  }
};

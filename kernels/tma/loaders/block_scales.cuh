// A stage's block scales: one for each row, then one for each SCALE_COLS columns. They may have any strides, so TMA
// cannot bring them. A's come four at a time where they are contiguous and aligned, since each copy takes long to issue.
static_assert(TILE_K == SCALE_BLOCK, "a k-tile has one scale along K");

struct BlockScaleLoader : Loader {
  static DEVICE void copy(const Params& params) {
    const Matrix<const float>&a = params.scale_a, &b = params.scale_b;
    Scheduler scheduler(params);
    const WorkTile& work = scheduler.work;
    PipelineState pipeline;
    for (scheduler.start(); scheduler.busy; scheduler.advance()) {
      const float* of_rows = &a.at(Scheduler::RAGGED_M ? 0 : work.batch, 0, work.first_k_tile);
      const float* of_cols = &b.at(work.batch, work.first_k_tile, 0);
      const int last_quad = min(TILE_M, params.m - work.m) - 4;
      const bool in_quads = a.row_stride == 1 && (u32(u64(of_rows + work.m) / sizeof(float)) | u32(a.col_stride) | last_quad) % 4 == 0 && last_quad >= 0;
      NO_UNROLL for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile; ++k_tile, pipeline.advance()) {
        const u32 rows = shared_address(a_scales_at(pipeline.stage)), cols = shared_address(b_scales_at(pipeline.stage));
        pipeline.wait_until_empty();
        if (in_quads) {
          UNROLL for (int first = 0; first < TILE_M; first += 4 * 32) {
            const int row = first + 4 * lane();
            if (row < TILE_M) cp_async_16(rows + row * sizeof(float), of_rows + work.m + min(row, last_quad));
          }
        } else {
          copy_scales<A_SCALES_BYTES>(rows, [&](int i) { return of_rows + u32(min(work.m + i, params.m - 1)) * a.row_stride; });
        }
        copy_scales<B_SCALES_BYTES>(cols, [&](int i) {
          return of_cols + u32(min(work.n + i * SCALE_COLS, params.n - 1)) / SCALE_BLOCK * b.col_stride;
        });
        cp_async_mbarrier_arrive(full_barrier(pipeline.stage));
        of_rows += a.col_stride, of_cols += b.row_stride;
      }
    }
    cp_async_wait_all();
  }

 private:
  template <int BYTES, class Address> static DEVICE void copy_scales(u32 target, Address source) {
    constexpr int COUNT = BYTES / sizeof(float);
    UNROLL for (int first = 0; first < COUNT; first += 32)
      if (first + lane() < COUNT) cp_async_4(target + (first + lane()) * sizeof(float), source(first + lane()));
  }
};

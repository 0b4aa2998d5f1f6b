// One thread keeps the ring full. Another warms L2 before the previous kernel has ended, and a warp copies block scales.

// Where a tile of an operand comes from.
struct Source {
  const TensorMap* maps;
  const int* batched;
  int batch, row;
};

DEVICE Source a_source(const Params& params, const Work& work) { return {params.a, params.a_batched, work.batch, work.m}; }
DEVICE Source b_source(const Params& params, const Work& work) { return {params.b, params.b_batched, work.batch, work.n}; }

// Calls `visit(box, offset in the tile, map, x, y, z)` for each TMA box of an operand's tile at one K step.
template <class Operand, class Visit> DEVICE void for_each_box(const Source& source, int step, Visit visit) {
  UNROLL for (int box = 0; box < Operand::BOXES; ++box) {
    const int box_row = Operand::box_row(box), box_k = Operand::box_k(box);
    const int plane = box_row / Operand::PLANE_ROWS;
    const int row = source.row + box_row % Operand::PLANE_ROWS, k = step * TILE_K + box_k;
    visit(box, Operand::offset(box_row, box_k), source.maps[plane], Operand::K_MAJOR ? k : row, Operand::K_MAJOR ? row : k,
          source.batch * source.batched[plane]);
  }
}

template <class Operand> DEVICE void load_tile(u32 tile, u32 full, const Source& source, int step) {
  for_each_box<Operand>(source, step, [&](int box, int offset, const TensorMap& map, int x, int y, int z) {
    if constexpr (Operand::SHARERS == 1) {
      tma_load(tile + offset, full, map, x, y, z);
    } else if (u32(step * Operand::BOXES + box) % Operand::SHARERS == Operand::place(cluster_rank())) {
      // Sharers take the boxes in turn, across steps too, so a tile need not divide among them.
      tma_multicast(tile + offset, full, map, x, y, z, sharers<Operand>());
    }
  });
}

DEVICE void produce(const Params& params, Scheduler& scheduler) {
  const Work& work = scheduler.work;
  Ring ring;
  for (begin_work(params, scheduler); scheduler.busy; scheduler.advance()) {
    NO_UNROLL for (int step = work.first_step; step < work.end_step; ++step, ring.advance()) {
      const u32 full = full_barrier(ring.stage);
      ring.wait_until_empty();
      arrive_expecting(full, params.stage_bytes);
      load_tile<OperandB>(ring.b_tile(), full, b_source(params, work), step);
      load_tile<OperandA>(ring.a_tile(), full, a_source(params, work), step);
    }
  }
  let_next_kernel_start();
  if constexpr (MULTICASTS)  // this CTA must outlive its peers' last arrivals on its barriers
    NO_UNROLL for (int stage = 0; stage < STAGES; ++stage, ring.advance()) ring.wait_until_empty();
}

template <int COUNT, class Address> DEVICE void copy_words(u32 target, Address source) {
  UNROLL for (int first = 0; first < COUNT; first += 32)
    if (first + lane() < COUNT) copy_word(target + (first + lane()) * sizeof(float), source(first + lane()));
}

// Scales may have any strides, so TMA cannot bring them.
DEVICE void copy_scales(const Params& params) {
  const Matrix<const float>&a = params.scale_a, &b = params.scale_b;
  Scheduler scheduler(params);
  const Work& work = scheduler.work;
  Ring ring;
  for (begin_work(params, scheduler); scheduler.busy; scheduler.advance()) {
    const float* of_rows = &a.at(GROUPED ? 0 : work.batch, 0, work.first_step);
    const float* of_cols = &b.at(work.batch, work.first_step, 0);
    NO_UNROLL for (int step = work.first_step; step < work.end_step; ++step, ring.advance()) {
      const u32 staged = shared_address(ring.scales_at());
      ring.wait_until_empty();
      copy_words<TILE_M>(staged, [&](int i) { return of_rows + u32(min(work.m + i, params.schedule.m - 1)) * a.row_stride; });
      copy_words<SCALES - TILE_M>(staged + TILE_M * sizeof(float), [&](int i) {
        return of_cols + u32(min(work.n + i * SCALE_COLS, params.schedule.n - 1)) / TILE_K * b.col_stride;
      });
      arrive_after_copies(full_barrier(ring.stage));
      of_rows += a.col_stride, of_cols += b.row_stride;
    }
  }
  wait_for_copies();
}

// The `readers` CTAs that need one tile of an operand take its K steps in turn.
template <class Operand> DEVICE void prefetch_tiles(const Source& source, int step, int end_step, int readers) {
  NO_UNROLL for (; step < end_step && is_overlapping(); step += readers)
    for_each_box<Operand>(source, step, [&](int, int, const TensorMap& map, int x, int y, int z) { tma_prefetch(map, x, y, z); });
}

// L2 is coherent, so this is safe even if the previous kernel is still writing the operands. Once that kernel has
// ended, prefetches would only hold up the loads.
DEVICE void warm_l2(const Params& params, const Work& work) {
  const int first = work.first_step, end = min(work.end_step, first + params.prefetch_steps);
  prefetch_tiles<OperandB>(b_source(params, work), first + ceil_div(work.m, TILE_M), end, ceil_div(params.schedule.m, TILE_M));
  prefetch_tiles<OperandA>(a_source(params, work), first + ceil_div(work.n, TILE_N), end, ceil_div(params.schedule.n, TILE_N));
}

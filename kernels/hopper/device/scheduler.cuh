// Which tiles a CTA computes, and over which K steps. The producer and the consumers each walk the same list.
struct Work {
  int batch, layer;          // the operands' matrix, and the output's
  int m, n;                  // the tile's first row and column
  int m_end;                 // rows from here on belong to another group, or to nobody
  int first_step, end_step;  // never empty
};

class Scheduler {
 public:
  Work work;
  bool busy = false;  // whether `work` is still to do

  DEVICE explicit Scheduler(const Params& params) : schedule(params.schedule), group_ends(params.group_ends) {
    if constexpr (STREAM_K) stream_end = stream_begin(cluster() + 1);
    if constexpr (!GROUPED) advance();  // the previous kernel may still be writing the groups' sizes
  }

  DEVICE void advance() { busy = GROUPED ? next_in_groups() : next_whole() || (STREAM_K && next_streamed()); }

  static DEVICE int cluster() { return blockIdx.x / CLUSTER; }

  DEVICE int stream_begin(int cluster) const {
    return schedule.stream_ranges.begin(min(cluster, schedule.streaming_clusters));
  }

 private:
  const Schedule& schedule;
  const int* group_ends;
  int tile = cluster();
  int stream_end = 0;
  int group = -1, group_begin = 0, group_end = 0, tiles_before_group = 0;

  static DEVICE int clusters() { return gridDim.x / CLUSTER; }
  static DEVICE int first_row(int tile_row) { return (tile_row * CLUSTER_M + rank_m(cluster_rank())) * TILE_M; }
  static DEVICE int first_col(int tile_col) { return (tile_col * CLUSTER_N + rank_n(cluster_rank())) * TILE_N; }

  // Tiles run down bands of a few rows, and the bands to and fro, so that those in flight share operands in L2.
  DEVICE void locate(int index) {
    const int in_layer = schedule.layer_tiles.remainder(index);
    const int band = schedule.band_tiles.quotient(in_layer), in_band = schedule.band_tiles.remainder(in_layer);
    const int top = band * schedule.band_rows.value;
    const bool is_last = top + schedule.band_rows.value > schedule.tiles_m;
    const Divisor rows = is_last ? schedule.last_band_rows : schedule.band_rows;
    const int col = rows.quotient(in_band);
    work.layer = schedule.layer_tiles.quotient(index);
    work.batch = schedule.slices.quotient(work.layer);
    work.m = min(first_row(top + rows.remainder(in_band)), schedule.last_m);
    work.n = min(first_col(band % 2 ? schedule.tiles_n - 1 - col : col), schedule.last_n);
    work.m_end = schedule.m;
  }

  DEVICE void take_steps(int slice) {
    const int part = slice * CLUSTER_K + rank_k(cluster_rank());
    work.first_step = schedule.step_ranges.begin(part);
    work.end_step = schedule.step_ranges.begin(part + 1);
  }

  DEVICE bool next_whole() {
    if (tile >= schedule.whole_tiles) return false;
    locate(tile);
    take_steps(work.layer - work.batch * schedule.slices.value);
    tile += clusters();
    return true;
  }

  // A cluster takes its range from the back. So it publishes the start of one tile before it finishes another, for
  // which it waits on lower clusters only. Those were launched first, so two kernels at once cannot deadlock.
  DEVICE bool next_streamed() {
    const int begin = stream_begin(cluster());
    if (stream_end == begin) return false;
    const int streamed = schedule.steps.quotient(stream_end - 1), tile_begin = streamed * schedule.steps.value;
    locate(schedule.whole_tiles + streamed);
    work.first_step = max(begin - tile_begin, 0);
    work.end_step = stream_end - tile_begin;
    stream_end = tile_begin + work.first_step;
    return true;
  }

  DEVICE int group_tile_rows() const { return ceil_div(group_end - group_begin, CLUSTER_M * TILE_M); }

  DEVICE bool next_in_groups() {
    while (tile >= tiles_before_group + group_tile_rows() * schedule.tiles_n) {
      tiles_before_group += group_tile_rows() * schedule.tiles_n;
      if (++group == schedule.groups) return false;
      group_begin = group_end;
      group_end = end_of_group(group_ends, group, group_begin, schedule.m);
    }
    const int in_group = tile - tiles_before_group;
    const int band = schedule.band_tiles.quotient(in_group), top = band * schedule.band_rows.value;
    const u32 in_band = schedule.band_tiles.remainder(in_group), rows = min(group_tile_rows() - top, schedule.band_rows.value);
    const int col = in_band / rows;
    work.batch = group;
    work.layer = 0;
    work.m = group_begin + first_row(top + in_band % rows);
    work.n = min(first_col(band % 2 ? schedule.tiles_n - 1 - col : col), schedule.last_n);
    work.m_end = group_end;
    take_steps(0);
    tile += clusters();
    return true;
  }
};

DEVICE void begin_work(const Params& params, Scheduler& scheduler) {
  wait_for_earlier_kernels();
  if (!params.late_signal) let_next_kernel_start();
  if constexpr (GROUPED) scheduler.advance();
}

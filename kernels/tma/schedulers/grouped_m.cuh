// Tiles are counted group by group, and band by band within each. A group's first tile starts at its first row.
// Its last tile never moves back: it reads on into the next group, and stores only its own rows.
class GroupedMScheduler : public TileScheduler {
 public:
  static constexpr bool READS_MEMORY = true, RAGGED_M = true;

  using TileScheduler::TileScheduler;

  DEVICE bool next() {
    while (tile >= tiles_before_group + group_tile_rows() * params.tiles_n) {
      tiles_before_group += group_tile_rows() * params.tiles_n;
      if (++group == params.groups) return false;
      group_begin = group_end;
      group_end = end_of_group(params.offsets, group, group_begin, params.m);
    }
    const int in_group = tile - tiles_before_group;
    const int band = params.band_tiles.quotient(in_group), top = band * params.band_rows.value;
    const u32 in_band = params.band_tiles.remainder(in_group), rows = min(group_tile_rows() - top, params.band_rows.value);
    const int col = in_band / rows;
    work.batch = group;
    work.layer = 0;
    work.m = group_begin + first_row(top + in_band % rows);
    work.n = first_col(band, col);
    work.m_end = group_end;
    take_k_tiles(0);
    tile += clusters();
    return true;
  }

  static DEVICE void write_outside_tiles(const Params& params) {
    if (!params.zero_tail) return;
    for_each_stored([&](auto output) {
      zero_rows_past_groups<OUT_ALIGNED>(output.of(params, 0), params.m, params.n, params.offsets, params.groups, blockIdx.x, gridDim.x);
    });
  }

 private:
  int group = -1, group_begin = 0, group_end = 0, tiles_before_group = 0;

  DEVICE int group_tile_rows() const { return ceil_div(group_end - group_begin, CLUSTER_M * TILE_M); }
};

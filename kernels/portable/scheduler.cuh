// Which tiles a CTA computes. Tiles are numbered matrix by matrix, and each CTA takes every `gridDim.x`th.
struct Sizes {
  const int* offsets;  // where each group ends
  int m, n, k, batch;
};

struct Tile {
  int batch;  // which matrix, or which group
  int row, col;
  int row_end, k_begin, k_end;
};

constexpr int BAND_TILES = 8;  // tiles are numbered down bands this tall, so that a wave's operands stay in L2

class Scheduler {
  i64 index = blockIdx.x;  // counted from the first tile of `group`
  int group = 0;
  int group_begin = 0;

 public:
  // False when this CTA has no tile left.
  DEVICE bool next(const Sizes& sizes, Tile& tile) {
    const int tiles_n = ceil_div(sizes.n, TILE_N);
    tile = {0, 0, 0, sizes.m, 0, sizes.k};
    if constexpr (GROUPED_M || GROUPED_K) {
      if (!find_group(sizes, tiles_n, tile)) return false;
    } else {
      const i64 tiles = i64(ceil_div(sizes.m, TILE_M)) * tiles_n, passed = index < tiles ? 0 : index / tiles;
      if (passed >= sizes.batch - group) return false;
      group += int(passed);
      index -= passed * tiles;
    }
    tile.batch = group;
    place(u32(index), ceil_div(tile.row_end - tile.row, TILE_M), tiles_n, tile);
    index += gridDim.x;
    return true;
  }

 private:
  DEVICE bool find_group(const Sizes& sizes, int tiles_n, Tile& tile) {
    for (; group < sizes.batch; ++group) {
      const int group_end = end_of_group(sizes.offsets, group, group_begin, GROUPED_M ? sizes.m : sizes.k);
      (GROUPED_M ? tile.row : tile.k_begin) = group_begin;
      (GROUPED_M ? tile.row_end : tile.k_end) = group_end;
      const i64 tiles = i64(ceil_div(tile.row_end - tile.row, TILE_M)) * tiles_n;
      if (index < tiles) return true;
      index -= tiles;
      group_begin = group_end;
    }
    return false;
  }

  static DEVICE void place(u32 index, u32 tiles_m, u32 tiles_n, Tile& tile) {
    const u32 band_top = index / (BAND_TILES * tiles_n) * BAND_TILES, inside = index - band_top * tiles_n;
    const u32 height = min(int(tiles_m - band_top), BAND_TILES);
    tile.row += (band_top + inside % height) * TILE_M;
    tile.col = inside / height * TILE_N;
  }
};

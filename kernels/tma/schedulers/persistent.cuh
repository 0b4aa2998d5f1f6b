// Each cluster takes every `clusters()`th tile. Tiles are counted layer by layer, and a layer is one slice of K of one
// matrix of the batch.
class PersistentScheduler : public TileScheduler {
 public:
  using TileScheduler::TileScheduler;

  DEVICE bool next() {
    if (tile >= params.whole_tiles) return false;
    locate(tile);
    take_k_tiles(work.layer - work.batch * params.slices.value);
    tile += clusters();
    return true;
  }

 protected:
  DEVICE void locate(int index) {
    const int in_layer = params.layer_tiles.remainder(index);
    const int band = params.band_tiles.quotient(in_layer), in_band = params.band_tiles.remainder(in_layer);
    const int top = band * params.band_rows.value;
    const bool is_last = top + params.band_rows.value > params.tiles_m;
    const FastDivmod rows = is_last ? params.last_band_rows : params.band_rows;
    const int col = rows.quotient(in_band);
    work.layer = params.layer_tiles.quotient(index);
    work.batch = params.slices.quotient(work.layer);
    work.m = min(first_row(top + rows.remainder(in_band)), params.last_m);
    work.n = first_col(band, col);
    work.m_end = params.m;
  }
};

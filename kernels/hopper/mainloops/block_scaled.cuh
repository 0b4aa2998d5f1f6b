// Promotes each k-tile's product times its row's and its column's block scale.
struct ScaledPromotion {
  float scales[ATOM_VALUES];  // few of them differ

  DEVICE ScaledPromotion(u32 stage, int warpgroup, int atom) {
    const float* staged = reinterpret_cast<const float*>(shared_memory + a_scales_at(stage));
    const float* rows = staged + atom_m(warpgroup, atom) + thread_m(warpgroup_thread());
    const float* cols = staged + (B_SCALES_AT - A_SCALES_AT) / 4 + atom_n(warpgroup, atom) / SCALE_COLS;
    UNROLL for (int v = 0; v < ATOM_VALUES; ++v) scales[v] = rows[value_m(v)] * cols[value_n(v) / SCALE_COLS];
    __syncwarp();  // one lane releases the stage for all
  }

  DEVICE Acc add(Acc total, Acc product, int v) const { return fmaf(product, scales[v], total); }
};

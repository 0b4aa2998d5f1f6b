// FP8 wgmma accumulates with too few bits, so each k-tile's product is promoted: added to `acc` in fp32.
struct PromotingMainLoop {
  template <class AfterKTile, class Issued>
  static DEVICE void multiply(const Params& params, Accumulators& acc, PipelineState& pipeline, const WorkTile& work,
                              int warpgroup, AfterKTile after_k_tile, Issued issued) {
    UNROLL for (int v = 0; v < VALUES; ++v) acc[v] = 0;
    NO_UNROLL for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile; ++k_tile, pipeline.advance()) {
      pipeline.wait_until_full();
      UNROLL for (int atom = 0; atom < ATOMS; ++atom) {
        Acc products[ATOM_VALUES];
        wgmma_fence();
        UNROLL for (int k = 0; k < TILE_K; k += ATOM_K) multiply_atom(products, pipeline.stage, warpgroup, atom, k, k > 0);
        wgmma_commit();
        wgmma_wait<0>();
        UNROLL for (int v = 0; v < ATOM_VALUES; ++v) fence_operand(products[v]);
        if (atom == ATOMS - 1) release_stage(pipeline.stage);
        UNROLL for (int v = 0; v < ATOM_VALUES; ++v) acc[atom * ATOM_VALUES + v] += products[v];
      }
      after_k_tile(k_tile);
    }
    issued();
  }
};

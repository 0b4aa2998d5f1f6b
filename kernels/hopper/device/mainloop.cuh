// A consumer warpgroup multiplies its share of a tile: ATOMS instructions for each ATOM_K of depth.
constexpr int VALUES = ATOMS * ATOM_VALUES;
using Accumulators = Acc[VALUES];

DEVICE int warpgroup_thread() { return threadIdx.x % 128; }

template <class Operand> DEVICE u64 descriptor(u32 tile, int group_row, int row, int k) {
  const u32 start = (tile + Operand::offset(group_row, 0)) & 0x3FFFF;
  return Operand::DESCRIPTOR + (start / 16 + Operand::offset(row, k) / 16);
}

// `group` is this warpgroup's place among those that share the tile.
DEVICE void multiply_atom(Acc* sums, const Ring& ring, int group, int atom, int k, bool add) {
  wgmma(sums, descriptor<OperandA>(ring.a_tile(), atom_m(group, 0), atom_m(0, atom), k),
        descriptor<OperandB>(ring.b_tile(), atom_n(group, 0), atom_n(0, atom), k), add);
}

// One step's wgmmas stay in flight while the next are issued. `issued` runs once the last ones are.
template <class AfterStep, class Issued>
DEVICE void multiply(Accumulators& acc, Ring& ring, const Work& work, int group, AfterStep after_step, Issued issued) {
  int step = work.first_step;
  u32 previous = 0;
  NO_UNROLL do {
    const bool started = step > work.first_step;
    ring.wait_until_full();
    begin_wgmmas();
    UNROLL for (int k = 0; k < TILE_K; k += ATOM_K)
      UNROLL for (int atom = 0; atom < ATOMS; ++atom)
        multiply_atom(acc + atom * ATOM_VALUES, ring, group, atom, k, started || k > 0);
    commit_wgmmas();
    wait_for_wgmmas<1>();
    if (started) release(previous);
    previous = ring.stage;
    ring.advance();
    after_step(step);
  } while (++step < work.end_step);
  issued();
  wait_for_wgmmas<0>();
  UNROLL for (int v = 0; v < VALUES; ++v) pin(acc[v]);
  release(previous);
}

// FP8 wgmma sums with too few bits, so each step's sum is added to `acc` in fp32, times its block scales if any.
template <class AfterStep, class Issued>
DEVICE void multiply_promoting(Accumulators& acc, Ring& ring, const Work& work, int group, AfterStep after_step, Issued issued) {
  UNROLL for (int v = 0; v < VALUES; ++v) acc[v] = 0;
  NO_UNROLL for (int step = work.first_step; step < work.end_step; ++step, ring.advance()) {
    ring.wait_until_full();
    UNROLL for (int atom = 0; atom < ATOMS; ++atom) {
      Acc sums[ATOM_VALUES];
      begin_wgmmas();
      UNROLL for (int k = 0; k < TILE_K; k += ATOM_K) multiply_atom(sums, ring, group, atom, k, k > 0);
      commit_wgmmas();
      float scales[ATOM_VALUES];  // few of them differ
      if constexpr (BLOCK_SCALED) {
        const float* staged = reinterpret_cast<const float*>(shared_memory + ring.scales_at());
        const float* rows = staged + atom_m(group, atom) + thread_m(warpgroup_thread());
        const float* cols = staged + TILE_M + atom_n(group, atom) / SCALE_COLS;
        UNROLL for (int v = 0; v < ATOM_VALUES; ++v) scales[v] = rows[value_m(v)] * cols[value_n(v) / SCALE_COLS];
        __syncwarp();  // one lane releases the stage for all
      }
      wait_for_wgmmas<0>();
      UNROLL for (int v = 0; v < ATOM_VALUES; ++v) pin(sums[v]);
      if (atom == ATOMS - 1) release(ring.stage);
      UNROLL for (int v = 0; v < ATOM_VALUES; ++v) {
        Acc& total = acc[atom * ATOM_VALUES + v];
        if constexpr (BLOCK_SCALED) total = fmaf(sums[v], scales[v], total);
        else total += sums[v];
      }
    }
    after_step(step);
  }
  issued();
}

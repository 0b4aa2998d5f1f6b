// The kernel: each CTA multiplies and stores its tiles one after another.
DEVICE void zero_tail(const Params& params) {
  constexpr int WARPS = THREADS / 32;
  const int warp = blockIdx.x * WARPS + threadIdx.x / 32;
  UNROLL for (int output = 0; output < OUTPUTS; ++output)
    zero_rows_past_groups<OUT_ALIGNED>(params.out[output], params.m, params.n, params.offsets, params.batch, warp, gridDim.x * WARPS);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) portable_gemm(const __grid_constant__ Params params) {
  pdl_wait();
  Scheduler scheduler;
  for (WorkTile tile; scheduler.next(params, tile);) {
    Accumulators acc = {};
    multiply_tile(params, tile, acc);
    pdl_launch_dependents();
    store_tile(params, tile, acc);
  }
  if (GROUPED_M && params.zero_tail) zero_tail(params);
}

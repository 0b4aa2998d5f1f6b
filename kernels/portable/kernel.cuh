// The kernel: each CTA multiplies and stores its tiles one after another.
struct Parameters {
  Operands operands;
  Results results;
  Sizes sizes;
  int zero_tail;  // the rows past the last group are to be zeroed
};

DEVICE void zero_tail(const Results& results, const Sizes& sizes) {
  constexpr int WARPS = THREADS / 32;
  const int warp = blockIdx.x * WARPS + threadIdx.x / 32;
  UNROLL for (int output = 0; output < OUTPUTS; ++output)
    zero_rows_past_groups<OUT_ALIGNED>(results.out[output], sizes.m, sizes.n, sizes.offsets, sizes.batch, warp, gridDim.x * WARPS);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) portable_gemm(const __grid_constant__ Parameters parameters) {
  wait_for_earlier_kernels();
  Scheduler scheduler;
  for (Tile tile; scheduler.next(parameters.sizes, tile);) {
    Accumulators sums = {};
    multiply_tile(parameters.operands, parameters.sizes, tile, sums);
    let_next_kernel_start();
    store_tile(parameters.results, parameters.sizes, tile, sums);
  }
  if (GROUPED_M && parameters.zero_tail) zero_tail(parameters.results, parameters.sizes);
}

// The kernel: each CTA multiplies and stores its tiles one after another.
struct Parameters {
  Operands operands;
  Results results;
  Sizes sizes;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) portable_gemm(const __grid_constant__ Parameters parameters) {
  wait_for_earlier_kernels();
  Scheduler scheduler;
  for (Tile tile; scheduler.next(parameters.sizes, tile);) {
    Accumulators sums = {};
    multiply_tile(parameters.operands, parameters.sizes, tile, sums);
    let_next_kernel_start();
    store_tile(parameters.results, parameters.sizes, tile, sums);
  }
}

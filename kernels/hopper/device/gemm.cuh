// The kernel: CONSUMERS warpgroups multiply and store, and a last one loads.
// Cooperative consumers share each tile. In ping-pong two take tiles in turn, so one stores while the other multiplies.
DEVICE void consume(const Params& params, int consumer) {
  const int group = PINGPONG ? 0 : consumer;
  Scheduler scheduler(params);
  Work work;
  Ring ring;
  Staging staging(consumer);
  bool busy = first_work(params, scheduler, work);
  for (u32 count = 0; busy; busy = scheduler.next(work), ++count) {
    if constexpr (PINGPONG) {
      if (count % 2 != consumer) {
        ring.skip(work.end_step - work.first_step);
        continue;
      }
      wait(turn_barrier(consumer), (count + 3) / 2 % 2);  // only the very first turn passes a fresh barrier
    }
    if constexpr (CLUSTER_K > 1) open_inbox();

    Accumulators acc;
    const auto pass_turn = [&] {
      if (PINGPONG && lane() == 0) arrive(turn_barrier(consumer ^ 1));
    };
    if constexpr (PROMOTES) multiply_promoting(acc, ring, work, group, params, pass_turn);
    else multiply(acc, ring, work, group, pass_turn);

    if (CLUSTER_K > 1 && !reduce_in_cluster(acc, count % 2)) continue;
    if (STREAM_K && !reduce_in_stream(acc, work, scheduler, params)) continue;
    store_tile(acc, work, group, staging, params);
  }
  if constexpr (!DIRECT_STORE) staging.finish();
}

DEVICE void prefetch_maps(const Params& params) {
  prefetch_map(params.a[0]);
  UNROLL for (int plane = 0; plane < PLANES; ++plane) prefetch_map(params.b[plane]);
  if constexpr (OUT_ALIGNED && !DIRECT_STORE) prefetch_map(params.out_maps[0]);
}

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), CTAS_PER_SM)
tilewright_gemm(const __grid_constant__ Params params) {
  constexpr int LOADING_WARP = 4 * CONSUMERS;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle shows the compiler that it is uniform
  if (params.signal == AT_START) let_next_kernel_start();
  if (warp == LOADING_WARP && elect_one_lane()) prefetch_maps(params);
  if (warp == 0 && elect_one_lane()) init_barriers();
  __syncwarp();
  if constexpr (CLUSTER > 1) sync_cluster();
  else __syncthreads();

  if (warp >= LOADING_WARP) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    if (warp == LOADING_WARP) {
      if (elect_one_lane()) produce(params);
    } else if (warp == LOADING_WARP + 1 && !GROUPED) {
      if (elect_one_lane()) warm_l2(params);
    }
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    consume(params, warp / 4);
  }
}

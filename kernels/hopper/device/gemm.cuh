// The kernel: CONSUMERS warpgroups multiply and store, and a last one loads.
// Cooperative consumers share each tile. In ping-pong two take tiles in turn, so one stores while the other multiplies.
DEVICE void consume(const Params& params, int warp) {
  const int consumer = warp / 4, group = PINGPONG ? 0 : consumer;
  Scheduler scheduler(params);
  const Work& work = scheduler.work;
  wait_for_barriers();
  Ring ring;
  Writer writer(params, warp, group);
  u32 count = 0;
  for (begin_work(params, scheduler); scheduler.busy; scheduler.advance(), ++count) {
    if (PINGPONG && count % 2 != consumer) {
      ring.skip(work.end_step - work.first_step);
      continue;
    }
    if constexpr (CLUSTER_K > 1) open_inbox(warp);
    TileInputs inputs = writer.fetch_inputs(work);
    if constexpr (PINGPONG) wait(turn_barrier(consumer), (count + 3) / 2 % 2);  // only the very first turn passes a fresh barrier

#if __CUDACC_VER_MAJOR__ == 12  // its ptxas serialises wgmmas whose accumulators start undefined, even if they overwrite them
    Accumulators acc = {};
#else
    Accumulators acc;
#endif
    const auto after_step = [&](int step) {
      const bool is_last = step + 1 == work.end_step;
      if constexpr (HELD_ROUNDS > 0) writer.store_held(is_last ? HELD_ROUNDS : step - work.first_step);
      if (STAGED_INPUT >= 0 && ends_with_sum(work, warp, params)) inputs.after_step(step);
    };
    const auto pass_turn = [&] {
      if (PINGPONG && lane() == 0) arrive(turn_barrier(consumer ^ 1));
    };
    if constexpr (PROMOTES) multiply_promoting(acc, ring, work, group, after_step, pass_turn);
    else multiply(acc, ring, work, group, after_step, pass_turn);

    if (CLUSTER_K > 1 && !reduce_in_cluster(acc, warp, count % 2)) continue;
    if (STREAM_K && !reduce_in_stream(acc, work, scheduler, params)) continue;
    writer.write(acc, work, inputs);
  }
  writer.finish();
}

DEVICE void prefetch_maps(const Params& params) {
  prefetch_map(params.a[0]);
  UNROLL for (int plane = 0; plane < PLANES; ++plane) prefetch_map(params.b[plane]);
  if constexpr (OUT_ALIGNED && !DIRECT_STORE) prefetch_map(params.out_maps[0]);
}

DEVICE void zero_tail(const Params& params) {
  const Schedule& schedule = params.schedule;
  if (!params.zero_tail) return;
  UNROLL for (int output = 0; output < OUTPUTS; ++output)
    zero_rows_past_groups<OUT_ALIGNED>(params.out[output], schedule.m, schedule.n, params.group_ends, schedule.groups, blockIdx.x, gridDim.x);
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
tilewright_gemm(const __grid_constant__ Params params) {
  constexpr int LOADING_WARP = 4 * CONSUMERS, OPENING_WARP = LOADING_WARP + 2;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle shows the compiler that it is uniform
  if (warp < LOADING_WARP) {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    consume(params, warp);
    return;
  }
  if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
  if (warp >= OPENING_WARP) {
    if (elect_one_lane()) warp == OPENING_WARP ? init_barriers() : prefetch_maps(params);
    __syncwarp();
    if (warp != OPENING_WARP) {
      watch_earlier_kernels();
      if constexpr (GROUPED) zero_tail(params);
      return;
    }
    wait_for_barriers();
    if constexpr (BLOCK_SCALED) copy_scales(params);
    return;
  }
  Scheduler scheduler(params);
  wait_for_barriers();
  if (!elect_one_lane()) return;
  if (warp == LOADING_WARP) produce(params, scheduler);
  else if (scheduler.busy) warm_l2(params, scheduler.work);
}

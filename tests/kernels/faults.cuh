// A kernel for a cluster of two that makes whichever mistake it is told to, and otherwise none.
struct Parameters {
  TensorMap map;  // of `data`, in boxes of 8 rows by 128 bytes
  int* data;
  int fault;
};

extern "C" __global__ void __launch_bounds__(128, 4) faulty(const __grid_constant__ Parameters parameters) {
  const auto makes = [&](Fault fault) { return parameters.fault == fault; };
  const u32 tile = shared_address(0), full = shared_address(2048);
  int* const words = reinterpret_cast<int*>(shared_memory);
  const bool leads = threadIdx.x == 0;

  if (leads && !makes(BARRIER_NEVER_SET_UP)) mbarrier_init(full, 1);
  cluster_arrive();
  cluster_wait();
  if (!makes(NO_WAIT_FOR_EARLIER_KERNELS)) pdl_wait();
  if (makes(REGISTERS_OVER_BUDGET)) setmaxnreg_inc<232>();

  if (leads) {
    mbarrier_arrive_expect_tx(full, makes(TOO_MANY_BYTES_EXPECTED) ? 2048 : 1024);
    if (makes(EXTRA_ARRIVAL)) mbarrier_arrive(full);
    const u32 target = tile + (makes(TILE_OFF_ITS_SWIZZLE) ? 128 : 0);
    tma_load(target, full, parameters.map, makes(START_INSIDE_A_VECTOR) ? 1 : 0, 8 * blockIdx.x, 0);
  }
  if (!makes(NO_WAIT_FOR_THE_LOAD)) mbarrier_wait(full, 0);
  const int doubled = 2 * words[threadIdx.x];
  mbarrier_wait(full, 0);
  words[threadIdx.x] = doubled;
  words[threadIdx.x + 128] *= 2;
  if (!makes(NO_PROXY_FENCE)) fence_proxy_async();
  __syncthreads();
  if (!leads) return;

  tma_store(tile, parameters.map, 0, 8 * blockIdx.x, 0);
  tma_store_commit();
  if (makes(BUFFER_REUSED_EARLY)) words[0] = -7;
  if (!makes(EXIT_DURING_A_STORE)) tma_store_wait<0>();
  if (makes(GLOBAL_OVERRUN)) parameters.data[512] = 0;
  if (makes(GLOBAL_MISALIGNMENT)) *reinterpret_cast<u64*>(parameters.data + 1) = 0;
  if (makes(SHARED_OVERRUN)) words[1024] = 0;
  if (makes(RANK_OUTSIDE_THE_CLUSTER)) mbarrier_arrive_on_rank(full, 2);
  if (makes(PEER_HAS_EXITED) && blockIdx.x == 0) {
    for (int turn = 0; turn < 1000; ++turn) __nanosleep(1);
    mbarrier_arrive_on_rank(full, 1);
  }
}

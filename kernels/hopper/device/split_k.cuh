// Partial sums of one tile meet in one CTA, in full precision and in a fixed order. Threads keep their own values.
constexpr int TILE_THREADS = 32 * TILE_WARPS;
constexpr int TILE_QUADS = VALUES / 4 * TILE_THREADS;

// Where this thread's values `v` to `v + 3` lie in a list of partial tiles.
DEVICE int quad_index(int partial_tile, int v) { return partial_tile * TILE_QUADS + v / 4 * TILE_THREADS + threadIdx.x; }

DEVICE void add_partial_tile(Accumulators& acc, const Quad* partial_tiles, int partial_tile) {
  const Quad* mine = partial_tiles + quad_index(partial_tile, 0);
  UNROLL for (int v = 0; v < VALUES; v += 4) {
    const Quad quad = mine[v / 4 * TILE_THREADS];
    UNROLL for (int i = 0; i < 4; ++i) acc[v + i] += quad.values[i];
  }
}

// ---- Inside a cluster: the other ranks write into rank 0's inbox.

DEVICE void open_inbox() {
  if (cluster_rank() != 0) return;
  if (threadIdx.x == 0) arrive_expecting(inbox_full_barrier(), (CLUSTER_K - 1) * TILE_QUADS * sizeof(Quad));
  __syncwarp();
  if (0 < lane() && lane() < CLUSTER_K) arrive_on_rank(inbox_vacant_barrier(), lane());
}

// Returns whether this CTA now holds the whole sum.
DEVICE bool reduce_in_cluster(Accumulators& acc, u32 parity) {
  if (cluster_rank() != 0) {
    const u32 inbox = on_rank(shared_address(INBOX_AT), 0), full = on_rank(inbox_full_barrier(), 0);
    wait(inbox_vacant_barrier(), parity);
    UNROLL for (int v = 0; v < VALUES; v += 4)
      send(inbox + quad_index(cluster_rank() - 1, v) * sizeof(Quad), full,
           bits_of(acc[v]), bits_of(acc[v + 1]), bits_of(acc[v + 2]), bits_of(acc[v + 3]));
    return false;
  }
  wait(inbox_full_barrier(), parity);
  UNROLL for (int sender = 0; sender < CLUSTER_K - 1; ++sender)
    add_partial_tile(acc, reinterpret_cast<const Quad*>(shared_memory + INBOX_AT), sender);
  return true;
}

// ---- Stream-K: each CTA has a partial tile in the workspace, and each of its warps a flag.

// A flag is raised when it holds this value, and its reader lowers it. So the workspace needs no clearing, and nothing
// outlives a call: other data would have to match all 64 bits, at exactly that place.
constexpr u64 RAISED = 0xFFD3'7A1C'FFA6'95E1;

DEVICE u64* flag_of(const Params& params, int cta) { return params.flags + cta * TILE_WARPS + threadIdx.x / 32; }

// Returns whether this CTA now holds the whole sum.
DEVICE bool reduce_in_stream(Accumulators& acc, const Work& work, const Scheduler& scheduler, const Params& params) {
  if (work.end_step < params.schedule.steps.value) {
    Quad* mine = params.partial_sums + quad_index(blockIdx.x, 0);
    UNROLL for (int v = 0; v < VALUES; v += 4) mine[v / 4 * TILE_THREADS] = {{acc[v], acc[v + 1], acc[v + 2], acc[v + 3]}};
    __syncwarp();
    if (lane() == 0) store_release(flag_of(params, blockIdx.x), RAISED);
    return false;
  }
  int cluster = Scheduler::cluster();
  const int tile_begin = scheduler.stream_begin(cluster) - work.first_step;
  NO_UNROLL while (scheduler.stream_begin(cluster) > tile_begin) {
    const int cta = --cluster * CLUSTER + cluster_rank();
    while (load_acquire(flag_of(params, cta)) != RAISED) {}
    __syncwarp();
    if (lane() == 0) *flag_of(params, cta) = 0;
    add_partial_tile(acc, params.partial_sums, cta);
  }
  return true;
}

// Partial sums of one tile meet in one CTA, in full precision and in a fixed order. Threads keep their own values.
constexpr int TILE_THREADS = 32 * TILE_WARPS;
constexpr int TILE_QUADS = VALUES / 4 * TILE_THREADS;

// ---- Inside a cluster: each warp's sums meet in the inbox of the rank that owns that warp.

DEVICE bool is_owner(int warp) { return warp % OWNERS == cluster_rank(); }

// Where this thread's values `v` to `v + 3` from the owner's `sender`th peer lie.
DEVICE int inbox_offset(int warp, int sender, int v) {
  return INBOX_AT + (((warp / OWNERS * (CLUSTER_K - 1) + sender) * (VALUES / 4) + v / 4) * 32 + lane()) * sizeof(Quad);
}

DEVICE void open_inbox(int warp) {
  if (!is_owner(warp)) return;
  if (lane() == 0) arrive_expecting(inbox_full_barrier(), (CLUSTER_K - 1) * 32 * VALUES * sizeof(Acc));
  __syncwarp();
  if (lane() < CLUSTER_K) arrive_on_rank(inbox_vacant_barrier(), lane());
}

// Returns whether this warp now holds the whole sum. Ranks add up in one order whoever the owner is, since
// overlapping tiles must give the same bits.
DEVICE bool reduce_in_cluster(Accumulators& acc, int warp, u32 parity) {
  const int owner = warp % OWNERS, rank = cluster_rank();
  wait(inbox_vacant_barrier(), parity);
  if (rank != owner) {
    const u32 inbox = on_rank(shared_address(0), owner), full = on_rank(inbox_full_barrier(), owner);
    UNROLL for (int v = 0; v < VALUES; v += 4)
      send(inbox + inbox_offset(warp, rank - (rank > owner), v), full,
           bits_of(acc[v]), bits_of(acc[v + 1]), bits_of(acc[v + 2]), bits_of(acc[v + 3]));
    return false;
  }
  wait(inbox_full_barrier(), parity);
  UNROLL for (int v = 0; v < VALUES; v += 4) {
    const Quad own = {{acc[v], acc[v + 1], acc[v + 2], acc[v + 3]}};
    UNROLL for (int peer = 0; peer < CLUSTER_K; ++peer) {
      Quad term = own;
      if (peer != owner) term = *reinterpret_cast<const Quad*>(shared_memory + inbox_offset(warp, peer - (peer > owner), v));
      UNROLL for (int i = 0; i < 4; ++i) acc[v + i] = peer == 0 ? term.values[i] : acc[v + i] + term.values[i];
    }
  }
  return true;
}

// ---- Stream-K: each CTA has a partial tile in the workspace, and each of its warps a flag.

// A flag is raised when it holds this value, and its reader lowers it. So the workspace needs no clearing, and nothing
// outlives a call: other data would have to match all 64 bits, at exactly that place.
constexpr u64 RAISED = 0xFFD3'7A1C'FFA6'95E1;

DEVICE u64* flag_of(const Params& params, int cta) { return params.flags + cta * TILE_WARPS + threadIdx.x / 32; }

// This thread's first values in a CTA's partial tile. Each next four lie TILE_THREADS further.
DEVICE Quad* partial_sums_of(const Params& params, int cta) { return params.partial_sums + cta * TILE_QUADS + threadIdx.x; }

DEVICE bool ends_k(const Work& work, const Params& params) { return work.end_step == params.schedule.steps.value; }

// Returns whether this CTA now holds the whole sum.
DEVICE bool reduce_in_stream(Accumulators& acc, const Work& work, const Scheduler& scheduler, const Params& params) {
  if (!ends_k(work, params)) {
    Quad* mine = partial_sums_of(params, blockIdx.x);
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
    const Quad* theirs = partial_sums_of(params, cta);
    UNROLL for (int v = 0; v < VALUES; v += 4) {
      const Quad quad = theirs[v / 4 * TILE_THREADS];
      UNROLL for (int i = 0; i < 4; ++i) acc[v + i] += quad.values[i];
    }
  }
  return true;
}

// Whether this warp will be the one to apply the epilogue.
DEVICE bool ends_with_sum(const Work& work, int warp, const Params& params) {
  return (CLUSTER_K == 1 || is_owner(warp)) && (!STREAM_K || ends_k(work, params));
}

// Each rank of a cluster multiplies a part of K. A warp's accumulators then meet in the reduction buffer of the rank
// that reduces that warp, in full precision and in a fixed order. Threads keep their own values.
constexpr int SENT_BYTES = (CLUSTER_K - 1) * 32 * VALUES * sizeof(Acc);  // for one warp
static_assert(REDUCTION_BYTES == (TILE_WARPS + REDUCING_RANKS - 1) / REDUCING_RANKS * SENT_BYTES);

DEVICE int reduced_warps() { return ceil_div(TILE_WARPS - cluster_rank() % REDUCING_RANKS, REDUCING_RANKS); }

template <class Base> class ClusterSplitK : public Base {
 public:
  using Base::Base;

  DEVICE bool owns_result(int warp) const { return warp % REDUCING_RANKS == cluster_rank(); }

  DEVICE void begin_tile(int warp) const {
    if (!owns_result(warp)) return;
    if (lane() == 0) mbarrier_arrive_expect_tx(reduction_full_barrier(), SENT_BYTES);
    __syncwarp();
    if (lane() < CLUSTER_K) mbarrier_arrive_on_rank(reduction_empty_barrier(), lane());
  }

  // Ranks are added in one order whichever reduces, since overlapping tiles must give the same bits.
  DEVICE bool fixup(Accumulators& acc, int warp, u32 tiles_done) const {
    const int reducer = warp % REDUCING_RANKS, rank = cluster_rank();
    mbarrier_wait(reduction_empty_barrier(), tiles_done % 2);
    if (rank != reducer) {
      const u32 remote = map_to_rank(shared_address(0), reducer), full = map_to_rank(reduction_full_barrier(), reducer);
      UNROLL for (int v = 0; v < VALUES; v += 4)
        st_async(remote + quad_at(warp, rank - (rank > reducer), v), full,
                 bits_of(acc[v]), bits_of(acc[v + 1]), bits_of(acc[v + 2]), bits_of(acc[v + 3]));
      return false;
    }
    mbarrier_wait(reduction_full_barrier(), tiles_done % 2);
    UNROLL for (int v = 0; v < VALUES; v += 4) {
      const Quad own = {{acc[v], acc[v + 1], acc[v + 2], acc[v + 3]}};
      UNROLL for (int peer = 0; peer < CLUSTER_K; ++peer) {
        Quad term = own;
        if (peer != reducer) term = *reinterpret_cast<const Quad*>(shared_memory + quad_at(warp, peer - (peer > reducer), v));
        UNROLL for (int i = 0; i < 4; ++i) acc[v + i] = peer == 0 ? term.values[i] : acc[v + i] + term.values[i];
      }
    }
    return true;
  }

 private:
  using Quad = typename Base::Quad;

  // Where this thread's values `v` to `v + 3` from the reducing rank's `sender`th peer lie.
  static DEVICE int quad_at(int warp, int sender, int v) {
    const int sent = warp / REDUCING_RANKS * (CLUSTER_K - 1) + sender;
    return REDUCTION_AT + ((sent * (VALUES / 4) + v / 4) * 32 + lane()) * sizeof(Quad);
  }
};

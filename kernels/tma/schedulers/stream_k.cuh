// After the whole tiles, clusters share out the k-tiles of the last, partial wave. Each CTA has a partial tile in the
// workspace, and each of its warps a flag. The CTA that ends a tile's K adds the partial tiles, in a fixed order.
template <class Base> class StreamK : public Base {
 public:
  using Base::work;

  DEVICE explicit StreamK(const Params& params) : Base(params), stream_end(stream_begin(cluster() + 1)) {}

  DEVICE bool next() { return Base::next() || next_streamed(); }

  DEVICE bool owns_result(int warp) const { return work.end_k_tile == params.k_tiles.value; }

  DEVICE bool fixup(Accumulators& acc, int warp, u32 tiles_done) const {
    if (!owns_result(warp)) {
      Quad* own = partial_tile(blockIdx.x);
      UNROLL for (int v = 0; v < VALUES; v += 4) own[v / 4 * TILE_THREADS] = {{acc[v], acc[v + 1], acc[v + 2], acc[v + 3]}};
      __syncwarp();
      if (lane() == 0) store_release(flag(blockIdx.x), RAISED);
      return false;
    }
    int peer = cluster();
    const int tile_begin = stream_begin(peer) - work.first_k_tile;
    NO_UNROLL while (stream_begin(peer) > tile_begin) {
      const int cta = --peer * CLUSTER + cluster_rank();
      while (load_acquire(flag(cta)) != RAISED) {}
      __syncwarp();
      if (lane() == 0) *flag(cta) = 0;
      const Quad* partial = partial_tile(cta);
      UNROLL for (int v = 0; v < VALUES; v += 4) {
        const Quad quad = partial[v / 4 * TILE_THREADS];
        UNROLL for (int i = 0; i < 4; ++i) acc[v + i] += quad.values[i];
      }
    }
    return true;
  }

 protected:
  using Base::cluster;
  using Base::params;

 private:
  using Quad = typename Base::Quad;

  // A flag is raised when it holds this value, and its reader lowers it. So the workspace needs no clearing, and
  // nothing outlives a call: other data would have to match all 64 bits, at exactly that place.
  static constexpr u64 RAISED = 0xFFD3'7A1C'FFA6'95E1;
  static constexpr int TILE_QUADS = PARTIAL_TILE_BYTES / sizeof(Quad);

  int stream_end;

  DEVICE int stream_begin(int cluster) const { return params.stream_ranges.begin(min(cluster, params.streaming_clusters)); }
  DEVICE u64* flag(int cta) const { return params.flags + cta * TILE_WARPS + threadIdx.x / 32; }

  // This thread's first four values in a CTA's partial tile. Each next four lie TILE_THREADS further.
  DEVICE Quad* partial_tile(int cta) const { return reinterpret_cast<Quad*>(params.partial_tiles) + cta * TILE_QUADS + threadIdx.x; }

  // A cluster takes its range from the back. So it publishes the start of one tile before it finishes another, for
  // which it waits on lower clusters only. Those were launched first, so two kernels at once cannot deadlock.
  DEVICE bool next_streamed() {
    const int begin = stream_begin(cluster());
    if (stream_end == begin) return false;
    const int streamed = params.k_tiles.quotient(stream_end - 1), tile_begin = streamed * params.k_tiles.value;
    this->locate(params.whole_tiles + streamed);
    work.first_k_tile = max(begin - tile_begin, 0);
    work.end_k_tile = stream_end - tile_begin;
    stream_end = tile_begin + work.first_k_tile;
    return true;
  }
};

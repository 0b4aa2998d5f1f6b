// What a launch passes. `launch.py` fills it in this order.

// The work list counts the tiles of whole clusters, layer by layer. A layer is one slice of K of one matrix of the batch.
struct Schedule {
  int m, n;
  int last_m, last_n;       // no tile starts later: TMA is slow past an edge, so the last one overlaps its neighbour
  int tiles_m, tiles_n;
  int whole_tiles;          // the tiles after these are streamed
  int groups;
  Divisor layer_tiles, band_tiles, band_rows, last_band_rows;
  Divisor slices, steps;
  Partition step_ranges;    // one tile's K steps, over slices and the cluster's ranks along K
  int streaming_clusters;
  Partition stream_ranges;  // all K steps of the streamed tiles, over those clusters
};

struct alignas(16) Quad { Acc values[4]; };

struct Params {
  TensorMap a[1], b[PLANES], out_maps[OUTPUTS];
  Matrix<Out> out[OUTPUTS];
  EpilogueInputs inputs;
  Matrix<const float> scale_a, scale_b;
  const int* group_ends;
  Quad* partial_sums;
  u64* flags;
  int a_batched[1], b_batched[PLANES];  // 0 for an operand that the whole batch shares
  int stage_bytes;                      // less than a stage holds, if A is shorter than a tile
  int prefetch_steps;
  int late_signal;                      // the next kernel may start after the last load, not the first
  Schedule schedule;
  int zero_tail;                        // the rows past the last group are to be zeroed
};

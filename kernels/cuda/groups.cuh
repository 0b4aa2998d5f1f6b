// Groups that offsets on the device cut out of an axis of `extent` elements. Each offset is where a group ends.

// Whatever the offsets hold, groups follow one another inside the tensors.
DEVICE int end_of_group(const int* offsets, int group, int begin, int extent) { return min(max(offsets[group], begin), extent); }

// Writes zeros to the rows of an m x n output that lie past the last group. `warps` warps call it, and share the rows.
template <bool ALIGNED, class T>
DEVICE void zero_rows_past_groups(const Matrix<T>& out, int m, int n, const int* offsets, int groups, int warp, int warps) {
  if (offsets[groups - 1] >= m) return;
  const int lane = threadIdx.x % 32;
  int end = 0;
  NO_UNROLL for (int group = lane; group < groups; group += 32) end = end_of_group(offsets, group, end, m);
  UNROLL for (int other = 16; other > 0; other /= 2) end = max(end, __shfl_xor_sync(~0u, end, other));

  constexpr int WIDTH = ALIGNED ? 16 / sizeof(T) : 1;
  struct alignas(WIDTH * sizeof(T)) Zeros { T elements[WIDTH]; };
  NO_UNROLL for (u32 row = u32(end) + warp; row < m; row += warps)
    NO_UNROLL for (int col = lane * WIDTH; col < n; col += 32 * WIDTH) reinterpret_cast<Zeros&>(out.at(0, row, col)) = {};
}

// Writes fp32 operands to the workspace in bf16 pieces. A row holds, for each k-tile, one piece after the other.
constexpr int TILE_VECTORS = TILE_K / VECTOR;

DEVICE void split_vector(const Params& params, int copy, u32 index) {
  const Matrix<const float>& matrix = params.sources[copy];
  const bool transposes = matrix.row_stride == 1;  // neighbouring threads read neighbouring addresses
  const FastDivmod &rows = params.rows[copy], &k_tiles = params.k_tiles;
  const FastDivmod fast = transposes ? rows : k_tiles, slow = transposes ? k_tiles : rows;
  const int in_tile = index % TILE_VECTORS, inner = fast.remainder(index / TILE_VECTORS), rest = fast.quotient(index / TILE_VECTORS);
  const int batch = slow.quotient(rest), row = transposes ? inner : slow.remainder(rest), k_tile = transposes ? slow.remainder(rest) : inner;
  const int k = k_tile * TILE_K + in_tile * VECTOR;

  const float* source = &matrix.at(batch, row, k);
  struct alignas(sizeof(Vector)) Numbers { float each[VECTOR]; } numbers;
  if (matrix.col_stride == 1 && k + VECTOR <= params.given_k && u64(source) % sizeof(Vector) == 0)
    numbers = *reinterpret_cast<const Numbers*>(source);
  else
    UNROLL for (int i = 0; i < VECTOR; ++i) numbers.each[i] = k + i < params.given_k ? source[i * matrix.col_stride] : 0;

  UNROLL for (int i = 0; i < VECTOR; ++i) numbers.each[i] *= PIECE_SCALE;
  UNROLL for (int piece = 0; piece < PIECES; ++piece) {
    Vector vector;
    UNROLL for (int i = 0; i < VECTOR; i += 2) vector.words[i / 2] = take_pieces(numbers.each[i], numbers.each[i + 1]);
    params.targets[copy].at(batch, row, (k_tile * PIECES + piece) * TILE_VECTORS + in_tile) = vector;
  }
}

// A team reads a line only until it has seen that the line is not sparse. A dense one shows that at a glance.
constexpr int GLANCE_K = TEAM * QUAD_K, LEAST_SAMPLE = 16;  // nonzeros, from which a count may be estimated

struct Nonzeros { u32 count, mask; };

template <int LENGTH> DEVICE Nonzeros find_nonzeros(const float* line, i64 stride, int first_k, int end) {
  const int member = threadIdx.x % TEAM;
  float quads[LENGTH / GLANCE_K][QUAD_K];
  UNROLL for (int turn = 0; turn < LENGTH / GLANCE_K; ++turn) {
    const int k = first_k + turn * GLANCE_K + member * QUAD_K;
    const float* source = line + k * stride;
    UNROLL for (int i = 0; i < QUAD_K; ++i, source += stride) quads[turn][i] = k + i < end ? *source : 0;
  }
  Nonzeros found = {};
  UNROLL for (int turn = 0; turn < LENGTH / GLANCE_K; ++turn)
    UNROLL for (const float number : quads[turn]) found.count += number != 0, found.mask |= u32(number != 0) << (turn * TEAM + member);
  UNROLL for (int flip = 1; flip < TEAM; flip *= 2)
    found.count += __shfl_xor_sync(~0u, found.count, flip), found.mask |= __shfl_xor_sync(~0u, found.mask, flip);
  return found;
}

// A warp's teams stay together, since shuffles among a part of it are slow. One that has ended reads nothing.
DEVICE void survey_line(const Params& params, int number) {
  int operand = 0;
  UNROLL for (int later = 1; later < OPERANDS; ++later) operand += number >= params.first_lines[later];
  const int index = number - params.first_lines[operand], words = ceil_div(params.given_k, WORD_K);
  const FastDivmod& rows = params.given_rows[operand];
  const float* line = &params.given[operand].at(rows.quotient(index), rows.remainder(index), 0);
  const i64 stride = params.given[operand].col_stride;
  const bool exists = number < params.first_lines[OPERANDS], writes = exists && threadIdx.x % TEAM == 0;

  int end = exists ? params.given_k : 0;
  u32 count = find_nonzeros<GLANCE_K>(line, stride, 0, end).count;
  NO_UNROLL for (int word = 0; word < words; ++word) {
    const u32 estimate = __fdividef(float(count) * end, max(word * WORD_K, GLANCE_K));
    if (count >= LEAST_SAMPLE && !is_sparse(params, estimate)) count = estimate, end = 0;
    if (!__any_sync(~0u, end > 0)) break;
    const Nonzeros found = find_nonzeros<WORD_K>(line, stride, word * WORD_K, end);
    if (end == 0) continue;
    count = found.count + (word > 0 ? count : 0);  // the first word holds the glance
    if (writes) params.masks[i64(number) * words + word] = found.mask;
  }
  if (writes) params.counts[number] = count ? count : ONLY_ZEROS;
}

// With more CTAs on an SM, ptxas would lack the registers to have a word's loads in flight together.
extern "C" __global__ void __launch_bounds__(THREADS, 5) tilewright_split_fp32(const __grid_constant__ Params params) {
  pdl_wait();
  pdl_launch_dependents();
  // The last CTAs survey, since in a small problem they have nothing to split.
  const int first = (gridDim.x - 1 - blockIdx.x) * (THREADS / TEAM);
  for (int number = first; number < params.first_lines[OPERANDS]; number += gridDim.x * (THREADS / TEAM))
    survey_line(params, number + threadIdx.x / TEAM);
  UNROLL for (int copy = 0; copy < COPIES; ++copy)
    for (u32 index = blockIdx.x * THREADS + threadIdx.x; index < params.vectors[copy]; index += gridDim.x * THREADS)
      split_vector(params, copy, index);
}

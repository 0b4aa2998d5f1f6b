// Rounds dense rows to e4m3, with one scale for each span: a whole row, or a block of one. A team of threads takes a span.
constexpr int BITS = 8 * sizeof(Element), WORD_ELEMENTS = 32 / BITS;
struct alignas(16) Chunk { u32 words[CHUNK / WORD_ELEMENTS]; };  // elements would take a register each
struct alignas(CHUNK) Codes { u16 pairs[CHUNK / 2]; };

extern __shared__ u32 warp_largest[];

template <class T = Element> DEVICE float value_of(u32 low_bits) {
  if constexpr (sizeof(T) == 4) return __uint_as_float(low_bits);
  else return widen(T{u16(low_bits)});
}

// Magnitudes order as their bits do, with NaN above all, so that it reaches the scale. They stand at the top of a word.
DEVICE u32 largest_of(const Chunk chunk, u32 largest) {
  UNROLL for (int i = 0; i < CHUNK; ++i) largest = max(largest, chunk.words[i / WORD_ELEMENTS] << (i % WORD_ELEMENTS * BITS + 1));
  return largest;
}

DEVICE u32 team_largest(u32 largest) {
  UNROLL for (int flip = 1; flip < TEAM && flip < 32; flip *= 2) largest = max(largest, __shfl_xor_sync(~0u, largest, flip));
  if constexpr (TEAM > 32) {
    __syncthreads();  // the span before has been read
    if (threadIdx.x % 32 == 0) warp_largest[threadIdx.x / 32] = largest;
    __syncthreads();
    UNROLL for (int warp = 0; warp < TEAM / 32; ++warp) largest = max(largest, warp_largest[warp]);
  }
  return largest;
}

DEVICE float scale_of(u32 at_the_top) {
  const u32 largest = __float_as_uint(value_of(at_the_top >> (33 - BITS)));
  constexpr u32 LEAST = 27u << 23, INFINITE = 0x7F800000, MANTISSA = 0x7FFFFF;  // 2^-100 serves a span of zeros
  const float scale = __uint_as_float(max(largest, LEAST)) / 448.0f;
  return POWER_OF_TWO && largest < INFINITE ? __uint_as_float((__float_as_uint(scale) + MANTISSA) & INFINITE) : scale;
}

DEVICE Codes rounded(const Chunk chunk, float factor) {
  const auto scaled = [&](int i) { return value_of(chunk.words[i / WORD_ELEMENTS] >> i % WORD_ELEMENTS * BITS) * factor; };
  Codes codes;
  UNROLL for (int i = 0; i < CHUNK / 2; ++i)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes.pairs[i]) : "f"(scaled(2 * i + 1)), "f"(scaled(2 * i)));
  return codes;
}

extern "C" __global__ void __launch_bounds__(THREADS) tilewright_quantize(const __grid_constant__ Params params) {
  pdl_wait();
  pdl_launch_dependents();
  constexpr int TEAMS = THREADS / TEAM;
  for (u32 first_span = blockIdx.x * TEAMS; first_span < params.spans; first_span += gridDim.x * TEAMS) {
    const u32 span = first_span + threadIdx.x / TEAM;
    const int row = params.row_spans.quotient(span), block = params.row_spans.remainder(span);
    const int first = block * TEAM + threadIdx.x % TEAM, end = span < params.spans ? params.row_chunks : 0;
    const Chunk* source = reinterpret_cast<const Chunk*>(params.source) + i64(row) * params.row_chunks;
    Codes* target = reinterpret_cast<Codes*>(params.codes) + i64(row) * params.row_chunks;

    // What the registers cannot hold of a long row is read twice.
    Chunk held[HELD] = {};
    u32 largest = 0;
    UNROLL for (int i = 0; i < HELD; ++i) if (first + i * TEAM < end) held[i] = source[first + i * TEAM];
    for (int at = first + HELD * TEAM; TEAM == THREADS && at < end; at += TEAM) largest = largest_of(source[at], largest);
    UNROLL for (int i = 0; i < HELD; ++i) if (first + i * TEAM < end) largest = largest_of(held[i], largest);

    const float scale = scale_of(team_largest(largest)), factor = 1.0f / scale;
    if (threadIdx.x % TEAM == 0 && first < end) params.scales[i64(block) * params.scale_pitch + row] = scale;
    UNROLL for (int i = 0; i < HELD; ++i) if (first + i * TEAM < end) target[first + i * TEAM] = rounded(held[i], factor);
    for (int at = first + HELD * TEAM; TEAM == THREADS && at < end; at += TEAM) target[at] = rounded(source[at], factor);
  }
}

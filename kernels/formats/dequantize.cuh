// Writes a packed weight's values. A CTA of one warpgroup decodes a block as the main loop does, straight from global
// memory. The block passes through shared memory, since a thread's own pairs would fill only half of each sector.
struct alignas(16) Decoded { Half elements[VECTOR]; };
struct alignas(16) Values { Out elements[VECTOR]; };

extern __shared__ __align__(16) u32 staged[];

// Left to choose, ptxas spills a few registers of some formats to fit one more CTA.
extern "C" __global__ void __launch_bounds__(THREADS, 5) tilewright_dequantize(const __grid_constant__ Params params) {
  pdl_wait();
  pdl_launch_dependents();
  for (u32 index = blockIdx.x; index < params.blocks; index += gridDim.x) {
    const int strips_before = params.strip_blocks.quotient(index), block = params.strip_blocks.remainder(index);
    const int expert = params.strips.quotient(strips_before), first_row = params.strips.remainder(strips_before) * STRIP_ROWS;
    const u8* strip = &params.packed.at(expert, first_row, 0);
    const Decoder decoder(strip + STRIP_HEAD_BYTES + i64(block) * BLOCK_BYTES);
    __syncthreads();  // the block before has been read
    UNROLL for (int pair = 0; pair < BLOCK_PAIRS; ++pair) staged[staged_at(threadIdx.x, 2 * pair) / 2] = decoder.decode(pair);
    __syncthreads();
    UNROLL for (int first = 0; first < STRIP_ROWS * BLOCK_DEPTH; first += THREADS * VECTOR) {
      const int row = (first + threadIdx.x * VECTOR) / BLOCK_DEPTH, col = threadIdx.x * VECTOR % BLOCK_DEPTH;
      const Decoded decoded = reinterpret_cast<const Decoded&>(staged[(row * STAGED_PITCH + col) / 2]);
      const float scale = __ldg(reinterpret_cast<const float*>(strip) + row);
      Values values;
      UNROLL for (int i = 0; i < VECTOR; ++i) values.elements[i] = narrow<Out>(widen(decoded.elements[i]) * Decoder::ROW_FACTOR * scale);
      if (first_row + row < params.n && block * BLOCK_DEPTH + col < params.k)
        reinterpret_cast<Values&>(params.values.at(expert, first_row + row, block * BLOCK_DEPTH + col)) = values;
    }
  }
}

// Writes a packed weight's values. A warpgroup decodes a block as the main loop does, straight from global memory.
struct alignas(2 * sizeof(Out)) Pair { Out values[2]; };

extern "C" __global__ void __launch_bounds__(THREADS) tilewright_dequantize(const __grid_constant__ Params params) {
  pdl_wait();
  pdl_launch_dependents();
  constexpr int WARPGROUPS = THREADS / 128;
  for (u32 index = blockIdx.x * WARPGROUPS + threadIdx.x / 128; index < params.blocks; index += gridDim.x * WARPGROUPS) {
    const int strips_before = params.strip_blocks.quotient(index), block = params.strip_blocks.remainder(index);
    const int expert = params.strips.quotient(strips_before), first_row = params.strips.remainder(strips_before) * STRIP_ROWS;
    const u8* strip = &params.packed.at(expert, first_row, 0);
    const Decoder decoder(strip + STRIP_HEAD_BYTES + i64(block) * BLOCK_BYTES);
    UNROLL for (int pair = 0; pair < BLOCK_PAIRS; ++pair) {
      const int row = row_in_block(warpgroup_thread(), 2 * pair);
      const int col = block * BLOCK_DEPTH + col_in_block(warpgroup_thread(), 2 * pair);
      const float scale = __ldg(reinterpret_cast<const float*>(strip) + row);
      const u32 bits = decoder.decode(pair);
      const auto value = [&](u32 half) { return narrow<Out>(widen(Half{u16(half)}) * Decoder::ROW_FACTOR * scale); };
      if (first_row + row < params.n && col < params.k)
        reinterpret_cast<Pair&>(params.values.at(expert, first_row + row, col)) = {value(bits), value(bits >> 16)};
    }
  }
}

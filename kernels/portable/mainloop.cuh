// Multiplies one tile. Copies run STAGES - 1 k-tiles ahead of the atoms, and fragments one step ahead.
using Accumulators = Acc[PLANES][OperandA::ATOMS][OperandB::ATOMS][ATOM_VALUES];

constexpr u32 STAGE_BYTES = OperandA::TILE_BYTES + PLANES * OperandB::TILE_BYTES;
static_assert(STEPS % 2 == 0, "each k-tile must start on the same one of the two sets of fragments");
// Copies hide between mma instructions. Spread among FMAs, they make ptxas hoist loads until the registers run out.
constexpr int COPYING_STEPS = USES_FMA ? 1 : STEPS - 1;

DEVICE u32 b_offset(u32 stage, int plane) { return stage + OperandA::TILE_BYTES + plane * OperandB::TILE_BYTES; }

struct Copiers {
  TileCopier<OperandA> a;
  TileCopier<OperandB> b[PLANES];

  DEVICE Copiers(const Params& params, const WorkTile& tile) {
    a = {params.a, GROUPED_M || GROUPED_K ? 0 : tile.batch, tile.row, tile.row_end, tile.k_begin, tile.k_end};
    UNROLL for (int plane = 0; plane < PLANES; ++plane) {
      b[plane] = {params.b[plane], GROUPED_K ? 0 : tile.batch, tile.col, params.n, tile.k_begin, tile.k_end};
    }
  }

  template <int PART, int PARTS> DEVICE void copy(u32 stage) {
    a.copy<PART, PARTS>(stage);
    UNROLL for (int plane = 0; plane < PLANES; ++plane) b[plane].copy<PART, PARTS>(b_offset(stage, plane));
  }

  DEVICE void commit() {
    cp_async_commit();
    a.advance();
    UNROLL for (int plane = 0; plane < PLANES; ++plane) b[plane].advance();
  }
};

struct Fragments {
  Fragment<OperandA> a;
  Fragment<OperandB> b[PLANES];

  DEVICE void load(u32 stage, int step) {
    a.load(stage, step);
    UNROLL for (int plane = 0; plane < PLANES; ++plane) b[plane].load(b_offset(stage, plane), step);
  }

  DEVICE void multiply_into(Accumulators& acc) {
    a.prepare();
    UNROLL for (int plane = 0; plane < PLANES; ++plane) b[plane].prepare();
    UNROLL for (int plane = 0; plane < PLANES; ++plane) {
      UNROLL for (int n = 0; n < OperandB::ATOMS; ++n) {
        UNROLL for (int turn = 0; turn < OperandA::ATOMS; ++turn) {
          const int m = n % 2 ? OperandA::ATOMS - 1 - turn : turn;  // to and fro: neighbours share an operand
          multiply_atom(acc[plane][m][n], a.atom(m), b[plane].atom(n));
        }
      }
    }
  }
};

// All steps of a stage but the last. As a loop it is too long for the compiler, which would leave it rolled.
template <int STEP = 0>
DEVICE void multiply_while_copying(Fragments (&fragments)[2], u32 reading, Copiers& copiers, u32 filling, Accumulators& acc) {
  fragments[(STEP + 1) % 2].load(reading, STEP + 1);
  copiers.copy<STEP, COPYING_STEPS>(filling);
  fragments[STEP % 2].multiply_into(acc);
  if constexpr (STEP + 2 < STEPS) multiply_while_copying<STEP + 1>(fragments, reading, copiers, filling, acc);
}

// Shared memory must be free on entry, and is free again on return.
DEVICE void multiply_tile(const Params& params, const WorkTile& tile, Accumulators& acc) {
  if (tile.k_begin == tile.k_end) return;
  Copiers copiers(params, tile);
  NO_UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) {
    copiers.copy<0, 1>(stage * STAGE_BYTES);
    copiers.commit();
  }
  cp_async_wait<STAGES - 2>();
  __syncthreads();

  Fragments fragments[2];
  u32 reading = 0, filling = (STAGES - 1) * STAGE_BYTES;
  fragments[0].load(reading, 0);
  NO_UNROLL for (int tiles_left = ceil_div(tile.k_end - tile.k_begin, TILE_K); tiles_left > 0; --tiles_left) {
    multiply_while_copying(fragments, reading, copiers, filling, acc);
    // One barrier does two jobs: the next stage has arrived, and every warp has loaded the last of this one.
    copiers.commit();
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    filling = reading;
    reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
    fragments[0].load(reading, 0);
    fragments[1].multiply_into(acc);
  }
  cp_async_wait<0>();  // zeros from past the end of K are still landing
  __syncthreads();
}

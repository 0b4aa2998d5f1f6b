// Multiplies one tile. Copies run STAGES - 1 tiles of K ahead of the atoms, and fragments one step ahead.
struct Operands {
  Matrix<const OperandA::Element> a;
  Matrix<const OperandB::Element> b[PLANES];  // transposed
};

using Accumulators = Accumulator[PLANES][OperandA::ATOMS][OperandB::ATOMS][ATOM_SUMS];

constexpr u32 STAGE_BYTES = OperandA::TILE_BYTES + PLANES * OperandB::TILE_BYTES;
static_assert(STEPS % 2 == 0, "each tile of K must start on the same one of the two sets of fragments");

DEVICE u32 b_offset(u32 stage, int plane) { return stage + OperandA::TILE_BYTES + plane * OperandB::TILE_BYTES; }

struct Copiers {
  TileCopier<OperandA> a;
  TileCopier<OperandB> b[PLANES];

  DEVICE Copiers(const Operands& operands, const Sizes& sizes, const Tile& tile) {
    a = {operands.a, GROUPED_M || GROUPED_K ? 0 : tile.batch, tile.row, tile.row_end, tile.k_begin, tile.k_end};
    UNROLL for (int plane = 0; plane < PLANES; ++plane) {
      b[plane] = {operands.b[plane], GROUPED_K ? 0 : tile.batch, tile.col, sizes.n, tile.k_begin, tile.k_end};
    }
  }

  template <int PARTS> DEVICE void copy(u32 stage, int part) {
    a.copy<PARTS>(stage, part);
    UNROLL for (int plane = 0; plane < PLANES; ++plane) b[plane].copy<PARTS>(b_offset(stage, plane), part);
  }

  DEVICE void commit() {
    commit_copies();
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

  DEVICE void multiply_into(Accumulators& sums) {
    a.prepare();
    UNROLL for (int plane = 0; plane < PLANES; ++plane) b[plane].prepare();
    UNROLL for (int k = 0; k < ATOMS_K; ++k) {
      UNROLL for (int plane = 0; plane < PLANES; ++plane) {
        UNROLL for (int n = 0; n < OperandB::ATOMS; ++n) {
          UNROLL for (int turn = 0; turn < OperandA::ATOMS; ++turn) {
            const int m = n % 2 ? OperandA::ATOMS - 1 - turn : turn;  // to and fro: neighbours share an operand
            multiply_atom(sums[plane][m][n], a.atom(m, k), b[plane].atom(n, k));
          }
        }
      }
    }
  }
};

// Shared memory must be free on entry, and is free again on return.
DEVICE void multiply_tile(const Operands& operands, const Sizes& sizes, const Tile& tile, Accumulators& sums) {
  if (tile.k_begin == tile.k_end) return;
  Copiers copiers(operands, sizes, tile);
  NO_UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) {
    copiers.copy<1>(stage * STAGE_BYTES, 0);
    copiers.commit();
  }
  wait_for_copies<STAGES - 2>();
  __syncthreads();

  Fragments fragments[2];
  u32 reading = 0, filling = (STAGES - 1) * STAGE_BYTES;
  fragments[0].load(reading, 0);
  NO_UNROLL for (int tiles_left = ceil_div(tile.k_end - tile.k_begin, TILE_K); tiles_left > 0; --tiles_left) {
    UNROLL for (int step = 0; step < STEPS; ++step) {
      if (step == STEPS - 1) {
        // One barrier does two jobs: the next stage has arrived, and every warp has loaded the last of this one.
        copiers.commit();
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        filling = reading;
        reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
      }
      fragments[(step + 1) % 2].load(reading, (step + 1) % STEPS);
      if (step < STEPS - 1) copiers.copy<STEPS - 1>(filling, step);
      fragments[step % 2].multiply_into(sums);
    }
  }
  wait_for_copies<0>();  // zeros from past the end of K are still landing
  __syncthreads();
}

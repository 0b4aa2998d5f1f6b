// The end of a tile. The atoms leave each thread with scattered sums, so they cross shared memory a slab of rows at a
// time, and come out as vectors along the rows: the epilogue's loads and the stores then coalesce.
struct Results {
  Matrix<Output> out[OUTPUTS];
  EpilogueInputs inputs;
};

DEVICE void write_slab(const Accumulators& sums, int slab) {
  using Piece = Vector<Accumulator, Slab::WRITE_ELEMENTS>;
  UNROLL for (int plane = 0; plane < PLANES; ++plane) {
    UNROLL for (int index = 0; index < OperandB::ATOMS * ATOM_SUMS / Slab::WRITE_ELEMENTS; ++index) {
      Piece piece;
      UNROLL for (int item = 0; item < Slab::WRITE_ELEMENTS; ++item) {
        const int value = item + Slab::WRITE_ELEMENTS * index;
        piece.items[item] = sums[plane][slab][value / ATOM_SUMS][value % ATOM_SUMS];
        // Stored as they are, sums would need neighbouring registers, and so share a bank with B's in every FMA.
        if constexpr (USES_FMA) piece.items[item] += 0.0f;
      }
      shared_at<Piece>(shared_address<Slab::Writes>(plane * Slab::BYTES, index)) = piece;
    }
  }
}

// Reads this thread's `turn`th vector of the slab, and stores the epilogue's results for it at (row, col).
DEVICE void store_vector(const Results& results, int batch, int row, int col, int turn) {
  using Piece = Vector<Accumulator, Slab::READ_ELEMENTS>;
  constexpr int PIECES = Slab::OUTPUT_ELEMENTS / Slab::READ_ELEMENTS;
  Piece pieces[PLANES][PIECES];
  UNROLL for (int plane = 0; plane < PLANES; ++plane) {
    UNROLL for (int index = 0; index < PIECES; ++index) {
      pieces[plane][index] = shared_at<Piece>(shared_address<Slab::Reads>(plane * Slab::BYTES, index + PIECES * turn));
    }
  }

  using Stored = Vector<Output, Slab::OUTPUT_ELEMENTS>;
  Stored stored[OUTPUTS];
  UNROLL for (int item = 0; item < Slab::OUTPUT_ELEMENTS; ++item) {
    const auto sum = [&](int plane) { return pieces[plane][item / Slab::READ_ELEMENTS].items[item % Slab::READ_ELEMENTS]; };
    if constexpr (PLAIN) {
      stored[0].items[item] = narrow<Output>(sum(0));  // an int32 would lose bits on its way through Real
    } else {
      Real given[PLANES], computed[OUTPUTS];
      UNROLL for (int plane = 0; plane < PLANES; ++plane) given[plane] = Real(sum(plane));
      epilogue(results.inputs, batch, row, col + item, given, computed);
      UNROLL for (int output = 0; output < OUTPUTS; ++output) stored[output].items[item] = narrow<Output>(computed[output]);
    }
  }
  UNROLL for (int output = 0; output < OUTPUTS; ++output) {
    reinterpret_cast<Stored&>(results.out[output].at(GROUPED_M ? 0 : batch, row, col)) = stored[output];
  }
}

// Shared memory must be free on entry, and is free again on return.
DEVICE void store_tile(const Results& results, const Sizes& sizes, const Tile& tile, const Accumulators& sums) {
  NO_UNROLL for (int slab = 0; slab < OperandA::ATOMS; ++slab) {
    UNROLL for (int known = 0; known < OperandA::ATOMS; ++known) {
      if (known == slab) write_slab(sums, known);  // registers cannot be indexed at run time
    }
    __syncthreads();
    NO_UNROLL for (int turn = 0; turn < Slab::TURNS; ++turn) {
      const int place = Slab::place(threadIdx.x, turn);
      const int row = tile.row + slab * Slab::ROWS + place / TILE_N, col = tile.col + place % TILE_N;
      // A vector is inside the matrix or outside it, since an aligned output's rows are whole vectors.
      if (row < tile.row_end && col < sizes.n) store_vector(results, tile.batch, row, col, turn);
    }
    __syncthreads();
  }
}

// The end of a tile. The atoms leave each thread with scattered accumulators, so those cross shared memory a subtile at
// a time, and come out as vectors along the rows: the epilogue's loads and the stores then coalesce.
DEVICE void write_subtile(const Accumulators& acc, int subtile) {
  using Piece = Vector<Acc, Subtile::WRITE_ELEMENTS>;
  UNROLL for (int plane = 0; plane < PLANES; ++plane) {
    UNROLL for (int index = 0; index < OperandB::ATOMS * ATOM_VALUES / Subtile::WRITE_ELEMENTS; ++index) {
      Piece piece;
      UNROLL for (int item = 0; item < Subtile::WRITE_ELEMENTS; ++item) {
        const int value = item + Subtile::WRITE_ELEMENTS * index;
        piece.items[item] = acc[plane][subtile][value / ATOM_VALUES][value % ATOM_VALUES];
        // Stored as they are, accumulators would need neighbouring registers, and so share a bank with B's in every FMA.
        if constexpr (USES_FMA) piece.items[item] += 0.0f;
      }
      shared_at<Piece>(shared_address<Subtile::Writes>(plane * Subtile::BYTES, index)) = piece;
    }
  }
}

// Reads this thread's `turn`th vector of the subtile, and stores the epilogue's results for it at (row, col).
DEVICE void store_vector(const Params& params, int batch, int row, int col, int turn) {
  using Piece = Vector<Acc, Subtile::READ_ELEMENTS>;
  constexpr int PIECES = Subtile::OUTPUT_ELEMENTS / Subtile::READ_ELEMENTS;
  Piece pieces[PLANES][PIECES];
  UNROLL for (int plane = 0; plane < PLANES; ++plane) {
    UNROLL for (int index = 0; index < PIECES; ++index) {
      pieces[plane][index] = shared_at<Piece>(shared_address<Subtile::Reads>(plane * Subtile::BYTES, index + PIECES * turn));
    }
  }

  using Stored = Vector<Out, Subtile::OUTPUT_ELEMENTS>;
  Stored stored[OUTPUTS];
  UNROLL for (int item = 0; item < Subtile::OUTPUT_ELEMENTS; ++item) {
    const auto sum = [&](int plane) { return pieces[plane][item / Subtile::READ_ELEMENTS].items[item % Subtile::READ_ELEMENTS]; };
    if constexpr (PLAIN) {
      stored[0].items[item] = narrow<Out>(sum(0));  // an int32 would lose bits on its way through Real
    } else {
      Real given[PLANES], computed[OUTPUTS];
      UNROLL for (int plane = 0; plane < PLANES; ++plane) given[plane] = Real(sum(plane));
      epilogue(params.inputs[0], batch, row, col + item, given, computed);
      UNROLL for (int output = 0; output < OUTPUTS; ++output) stored[output].items[item] = narrow<Out>(computed[output]);
    }
  }
  UNROLL for (int output = 0; output < OUTPUTS; ++output) {
    reinterpret_cast<Stored&>(params.out[output].at(GROUPED_M ? 0 : batch, row, col)) = stored[output];
  }
}

// Shared memory must be free on entry, and is free again on return.
DEVICE void store_tile(const Params& params, const WorkTile& tile, const Accumulators& acc) {
  NO_UNROLL for (int subtile = 0; subtile < OperandA::ATOMS; ++subtile) {
    UNROLL for (int known = 0; known < OperandA::ATOMS; ++known) {
      if (known == subtile) write_subtile(acc, known);  // registers cannot be indexed at run time
    }
    __syncthreads();
    NO_UNROLL for (int turn = 0; turn < Subtile::TURNS; ++turn) {
      const int place = Subtile::place(threadIdx.x, turn);
      const int row = tile.row + subtile * Subtile::ROWS + place / TILE_N, col = tile.col + place % TILE_N;
      // A vector is inside the matrix or outside it, since an aligned output's rows are whole vectors.
      if (row < tile.row_end && col < params.n) store_vector(params, tile.batch, row, col, turn);
    }
    __syncthreads();
  }
}

// The way of one operand: tiles from global to shared memory, then fragments from there to registers.
// Both are seen as rows by K, so B's rows are the output's columns. A line is a row or a column, whichever is contiguous.

// Copies successive tiles along K. A thread keeps one position along the lines, and steps from line to line.
template <class Operand> class TileCopier {
  using Element = typename Operand::Element;
  static constexpr int COPY_BYTES = Operand::COPY_ELEMENTS * sizeof(Element);

  const Element* next;
  i64 line_stride, k_stride;
  int rows_left, k_left;  // from this thread's first element

 public:
  TileCopier() = default;

  DEVICE TileCopier(const Matrix<const Element>& matrix, int batch, int row, int row_end, int k, int k_end) {
    const int first = Operand::first_copied(threadIdx.x);
    row += first % Operand::ROWS;
    k += first / Operand::ROWS;
    next = &matrix.at(batch, row, k);
    line_stride = Operand::K_MAJOR ? matrix.row_stride : matrix.col_stride;
    k_stride = Operand::K_MAJOR && Operand::COPY_ELEMENTS > 1 ? 1 : matrix.col_stride;
    rows_left = row_end - row;
    k_left = k_end - k;
  }

  // Starts one of PARTS shares of the tile. Whatever lies outside the matrix becomes zero.
  template <int PART, int PARTS> DEVICE void copy(u32 tile_offset) {
    if (Operand::COPYING_THREADS < THREADS && threadIdx.x >= Operand::COPYING_THREADS) return;
    const int lines_left = Operand::K_MAJOR ? rows_left : k_left, line_left = Operand::K_MAJOR ? k_left : rows_left;
    const int valid_bytes = RAGGED_LINES ? min(u32(line_left), u32(Operand::COPY_ELEMENTS)) * sizeof(Element) : COPY_BYTES;
    UNROLL for (int index = 0; index < Operand::COPIES; ++index) {
      if (index * PARTS / Operand::COPIES != PART) continue;
      const u32 to = shared_address<typename Operand::Writes>(tile_offset, index);
      const int bytes = line_left > 0 && index * Operand::LINE_STEP < lines_left ? valid_bytes : 0;
      if constexpr (Operand::IS_ASYNCHRONOUS) cp_async<COPY_BYTES>(to, next, bytes);
      else shared_at<Element>(to) = bytes ? *next : Element{};
      next += Operand::LINE_STEP * line_stride;
      if constexpr (Operand::IS_ASYNCHRONOUS) asm("" : "+l"(next));  // or each copy keeps its offset in registers
    }
  }

  DEVICE void advance() {
    next += TILE_K * k_stride - Operand::COPIES * Operand::LINE_STEP * line_stride;
    k_left -= TILE_K;
  }
};

// What a thread holds of one step along K: the registers of its atoms.
template <class Operand> struct Fragment {
  Word words[Operand::WORDS];

  DEVICE const Word* atom(int index) const { return words + index * (Operand::WORDS / Operand::ATOMS); }

  DEVICE void load(u32 tile_offset, int step) {
    UNROLL for (int index = 0; index < Operand::LOADS; ++index) {
      const u32 from = shared_address<typename Operand::Reads>(tile_offset, index + Operand::LOADS * step);
      if constexpr (Operand::USES_LDMATRIX) ldmatrix<!Operand::K_MAJOR>(words + 4 * index, from);
      else load_elements(index, from);
    }
  }

  // Apart from `load`, so that the loads have a whole step in which to arrive.
  DEVICE void prepare() {
    if constexpr (ROUNDS_TO_TF32) {
      UNROLL for (int index = 0; index < Operand::WORDS; ++index) words[index] = round_to_tf32(words[index]);
    }
  }

 private:
  DEVICE void load_elements(int index, u32 from) {
    if constexpr (sizeof(typename Operand::Element) == 1) {
      const int value = Operand::loaded_value(index);
      words[value / 4] = (value % 4 ? u32(words[value / 4]) : 0) | u32(shared_at<u8>(from)) << value % 4 * 8;
    } else {
      const auto loaded = shared_at<Vector<Word, Operand::LOAD_ELEMENTS>>(from);
      UNROLL for (int item = 0; item < Operand::LOAD_ELEMENTS; ++item) {
        words[Operand::loaded_value(item + Operand::LOAD_ELEMENTS * index)] = loaded.items[item];
      }
    }
  }
};

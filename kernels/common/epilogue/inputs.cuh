// The run-time inputs of an epilogue, as members of a kernel's parameters.
struct alignas(8) NumberInput { Real value; };

// `PLACE` gives each tensor a type of its own. An axis that a tensor lacks adds nothing to an address, so the compiler
// shares a load among many elements. Strides in bytes and unsigned coordinates keep any other axis to two instructions.
// A tensor of `PERIOD` columns repeats along N.
template <int PLACE, class T, bool BATCHED, bool ROWS, bool COLS, u32 PERIOD = 0> struct TensorInput {
  using Element = T;
  static constexpr bool VARIES_ALONG_M = ROWS, VARIES_ALONG_N = COLS;

  const u8* data;
  u64 batch_stride_bytes, row_stride_bytes, col_stride_bytes;

  static DEVICE u32 wrapped(u32 col) {
    if constexpr (PERIOD > 0) return col % PERIOD;
    else return col;
  }

  DEVICE const T* address(u32 batch, u32 row, u32 col) const {
    return reinterpret_cast<const T*>(data + (BATCHED ? batch * batch_stride_bytes : 0) + (ROWS ? row * row_stride_bytes : 0) +
                                      (COLS ? wrapped(col) * col_stride_bytes : 0));
  }

  // Whether each row is a run of aligned 16-byte vectors.
  DEVICE bool has_vectors() const {
    return col_stride_bytes == sizeof(T) && (u64(data) | row_stride_bytes | (BATCHED ? batch_stride_bytes : 0)) % 16 == 0;
  }

  DEVICE void prefetch(u32 batch, u32 row, u32 col) const {
    asm volatile("prefetch.global.L2 [%0];" :: "l"(address(batch, row, col)));
  }

  // A matrix may be `out` itself. The kernel writes no other input, so those loads may be shared across stores.
  DEVICE T load(u32 batch, u32 row, u32 col) const {
    const T* element = address(batch, row, col);
    if constexpr (ROWS && COLS) return *element;
    else if constexpr (sizeof(T) >= 4 || same_type<T, int8>) return __ldg(element);
    else return T{__ldg(&element->bits)};
  }
};

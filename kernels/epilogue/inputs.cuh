// The run-time inputs of an epilogue, as members of a kernel's parameters.
struct alignas(8) NumberInput { Real value; };

// Strides in bytes and unsigned coordinates keep an address to two instructions an axis.
template <class T> struct TensorInput {
  const u8* data;
  u64 batch_stride_bytes, row_stride_bytes, col_stride_bytes;

  DEVICE const T* address(u32 batch, u32 row, u32 col) const {
    return reinterpret_cast<const T*>(data + batch * batch_stride_bytes + row * row_stride_bytes + col * col_stride_bytes);
  }

  DEVICE void prefetch(u32 batch, u32 row, u32 col) const {
    asm volatile("prefetch.global.L2 [%0];" :: "l"(address(batch, row, col)));
  }

  DEVICE Real load(u32 batch, u32 row, u32 col) const { return Real(widen(*address(batch, row, col))); }

  // For memory that the kernel never writes, so that the load may be shared across stores.
  DEVICE Real load_read_only(u32 batch, u32 row, u32 col) const {
    const T* element = address(batch, row, col);
    if constexpr (sizeof(T) >= 4 || same_type<T, int8>) return Real(__ldg(element));
    else return Real(widen(T{__ldg(&element->bits)}));
  }
};

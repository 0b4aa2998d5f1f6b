// The instructions that move operands: from global to shared memory, and from there to registers.
extern __shared__ __align__(1024) u8 shared_memory[];

// What one load or store moves.
template <class T, int COUNT> struct alignas(sizeof(T) * COUNT) Vector { T items[COUNT]; };

template <class T> DEVICE T& shared_at(u32 address) { return *static_cast<T*>(__cvta_shared_to_generic(address)); }

// Where this thread makes its `index`th access to a tile. The swizzle is linear over XOR, and the thread's part shares
// no bits with the index's outside the swizzled field, so the rest becomes the instruction's immediate offset.
template <class Access> DEVICE u32 shared_address(u32 tile_offset, int index) {
  const auto swizzled = [](u32 element) {
    const u32 offset = element * Access::ELEMENT_BYTES;
    return offset ^ (offset >> Access::SWIZZLE_SHIFT & Access::SWIZZLED_BITS);
  };
  const u32 own = swizzled(Access::of_thread(threadIdx.x)), common = swizzled(Access::of_index(index));
  u32 base = u32(__cvta_generic_to_shared(shared_memory)) + tile_offset + (own ^ (common & Access::SWIZZLED_BITS));
  asm("" : "+r"(base));  // or the compiler adds the constant first, and keeps a register for each access
  return base + (common & ~Access::SWIZZLED_BITS);
}

// Reads `valid_bytes`, which may be none, and fills the rest of BYTES with zeros.
template <int BYTES> DEVICE void cp_async(u32 to, const void* from, int valid_bytes) {
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid_bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(BYTES), "r"(valid_bytes) : "memory");
  }
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's copies but the newest PENDING groups.
template <int PENDING> DEVICE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Loads four matrices of 8 rows by 16 bytes, one to a word. Each lane names a row.
template <bool TRANSPOSED> DEVICE void ldmatrix(u32* words, u32 row) {
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
  }
}

// The tensor cores would drop the low bits, which biases every product towards zero.
DEVICE u32 round_to_tf32(u32 word) {
  u32 rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(word)));
  return rounded;
}

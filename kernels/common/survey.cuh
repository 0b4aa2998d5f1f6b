// A survey has a count of nonzeros for each line: each row of A, and each column of a B. A sparse line's count is exact,
// and it has a mask, with a bit for each quad of K that holds a nonzero. Any other line's may be an estimate.
constexpr int QUAD_K = 4;
static_assert(WORD_K == 32 * QUAD_K);

// The count of a line of zeros. Its products are exact, so they are never few.
constexpr u32 ONLY_ZEROS = ~0u;

// Whether lines of these counts make few nonzero products, if their nonzeros lie at random.
template <class Params> DEVICE bool make_few_products(const Params& params, u32 count, u32 other_count) {
  return u64(count) * other_count <= u32(params.few_products_times_k);
}

// Of two lines that make few products, one is sparse.
template <class Params> DEVICE bool is_sparse(const Params& params, u32 count) { return make_few_products(params, count, count); }

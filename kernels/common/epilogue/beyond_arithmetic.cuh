// What a program may `read` beside its tensors: its element's place, and a `Step`'s value at its partner's place.
struct RowIndex {};
struct ColumnIndex {};
template <class Step> struct Partner {};

namespace op {

// To the nearest value of T. An integer drops its fraction and saturates, and NaN becomes the least one.
template <class T> DEVICE Real rounded(Real x) {
  if constexpr (same_type<T, int8> || same_type<T, int32>) {
    constexpr Real LIMIT = same_type<T, int8> ? 0x1p7 : 0x1p31;
    return int(x >= LIMIT ? LIMIT - 1 : x >= -LIMIT ? x : -LIMIT);
  } else {
    return widen(narrow<T>(x));
  }
}

}  // namespace op

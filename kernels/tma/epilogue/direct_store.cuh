// Straight from registers: the shortest way out for a small tile.
struct DirectStore : EpilogueOp {
  using EpilogueOp::EpilogueOp;

  DEVICE void store(int index, const Subtile& subtile, const Results (&results)[OUTPUTS]) {
    for_each_stored([&](auto output) {
      OutFragment<typename decltype(output)::Type> fragment;
      fragment.convert(results[output.INDEX], subtile);
      store_fragment(fragment, subtile, output.of(params, subtile.sibling));
    });
  }

 private:
  template <class T> static DEVICE void store_fragment(const OutFragment<T>& fragment, const Subtile& subtile, const Matrix<T>& out) {
    constexpr bool IN_PAIRS = OUT_ALIGNED && OutFragment<T>::PAIRED && value_n(1) == 1;
    const int m = subtile.m + thread_m(warpgroup_thread()), n = subtile.n + thread_n(warpgroup_thread());
    const i64 col_stride = OUT_ALIGNED ? 1 : out.col_stride;
    T* const corner = &out.at(subtile.layer, m, 0) + n * col_stride;
    UNROLL for (int v = 0; v < SUBTILE_VALUES; v += IN_PAIRS ? 2 : 1) {
      if (v >= subtile.values) continue;
      const bool inside = value_m(v) < subtile.m_end - m && value_n(v) < subtile.n_end - n;
      T* const target = corner + value_m(v) * out.row_stride + value_n(v) * col_stride;
      if constexpr (IN_PAIRS) store_if(inside, reinterpret_cast<u32*>(target), fragment.pairs[v / 2]);
      else store_if(inside, target, fragment.element(v));
    }
  }
};

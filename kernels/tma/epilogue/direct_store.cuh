// Straight from registers: the shortest way out for a small tile.
struct DirectStore : EpilogueOp {
  using EpilogueOp::EpilogueOp;

  DEVICE void store(int index, const Subtile& subtile, const Results (&results)[OUTPUTS]) {
    UNROLL for (int output = 0; output < OUTPUTS; ++output) {
      OutFragment fragment;
      fragment.convert(results[output], subtile);
      store_fragment(fragment, subtile, params.out[output]);
    }
  }

 private:
  static DEVICE void store_fragment(const OutFragment& fragment, const Subtile& subtile, const Matrix<Out>& out) {
    constexpr bool IN_PAIRS = OUT_ALIGNED && OutFragment::PAIRED && value_n(1) == 1;
    const int m = subtile.m + thread_m(warpgroup_thread()), n = subtile.n + thread_n(warpgroup_thread());
    const i64 col_stride = OUT_ALIGNED ? 1 : out.col_stride;
    Out* const corner = &out.at(subtile.layer, m, 0) + n * col_stride;
    UNROLL for (int v = 0; v < SUBTILE_VALUES; v += IN_PAIRS ? 2 : 1) {
      if (v >= subtile.values) continue;
      const bool inside = value_m(v) < subtile.m_end - m && value_n(v) < subtile.n_end - n;
      Out* const target = corner + value_m(v) * out.row_stride + value_n(v) * col_stride;
      if constexpr (IN_PAIRS) store_if(inside, reinterpret_cast<u32*>(target), fragment.pairs[v / 2]);
      else store_if(inside, target, fragment.element(v));
    }
  }
};

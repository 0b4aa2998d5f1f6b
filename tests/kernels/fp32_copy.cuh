struct Fp32Copy : EpilogueOp {
  using EpilogueOp::EpilogueOp;

  DEVICE void store(int index, const Subtile& subtile, const Results (&results)[OUTPUTS]) {
    UNROLL for (int v = 0; v < SUBTILE_VALUES; ++v) {
      const int m = subtile.m + thread_m(warpgroup_thread()) + value_m(v), n = subtile.n + thread_n(warpgroup_thread()) + value_n(v);
      if (v < subtile.values && m < subtile.m_end && n < subtile.n_end) params.copy.at(subtile.layer, m, n) = results[0][v];
    }
  }
};

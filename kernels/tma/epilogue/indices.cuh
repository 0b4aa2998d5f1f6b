// Tells the program its element's row and column. An addition is quicker than a conversion for each.
struct Indices : EpilogueOp {
  using EpilogueOp::EpilogueOp;

  DEVICE Real read(const RowIndex&, const Subtile& subtile, int v) const {
    return Real(subtile.m + thread_m(warpgroup_thread())) + Real(value_m(v));
  }

  DEVICE Real read(const ColumnIndex&, const Subtile& subtile, int v) const {
    return Real(subtile.n + thread_n(warpgroup_thread())) + Real(value_n(v));
  }
};

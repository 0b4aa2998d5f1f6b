// An element's partner lies in the lane whose number differs by PARTNER_LANE_BIT, or else in the same thread,
// PARTNER_STEP values away. The thread that holds the partner's accumulator computes what the program wants of it.
struct Pairs : EpilogueOp {
  using EpilogueOp::EpilogueOp;

  template <class Step, class Ops>
  DEVICE Real read_partner(const Partner<Step>&, const Ops& ops, const Accumulators& acc, int own_value) const {
    const bool is_second = PARTNER_LANE_BIT ? lane() & PARTNER_LANE_BIT : own_col(own_value) / PAIR_DISTANCE % 2;
    const int value = PARTNER_LANE_BIT ? own_value : own_value + (is_second ? -PARTNER_STEP : PARTNER_STEP);
    const Subtile subtile = subtile_of(work, value / ATOM_VALUES * ATOM_SUBTILES + value % ATOM_VALUES / SUBTILE_VALUES);
    const auto read = [&](const auto& input) { return ops.read(input, subtile, value - subtile.first_value); };
    Real found = Step::value(params.inputs[subtile.sibling], read, {Real(PARTNER_STEP < SUBTILE_VALUES ? acc[value] : afresh(acc[value]))});
    if constexpr (PARTNER_LANE_BIT > 0) found = __shfl_xor_sync(~0u, found, PARTNER_LANE_BIT);
    return Step::NEGATED_IN_FIRST_HALF && !is_second ? -found : found;
  }

 private:
  // From the column of the thread's first value.
  static DEVICE int own_col(int value) { return atom_n(0, value / ATOM_VALUES) + value_n(value % ATOM_VALUES); }
};

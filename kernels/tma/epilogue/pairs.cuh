// An element's partner lies in the lane whose number differs by PARTNER_LANE_BIT, or else in the same thread,
// PARTNER_STEP values away. The thread that holds the partner's accumulator computes what the program wants of it.
class Pairs : public EpilogueOp {
  Acc sums[SUBTILE_VALUES];  // the partners' in this thread, or else its own
  bool is_second[SUBTILE_VALUES];

 public:
  using EpilogueOp::EpilogueOp;

  DEVICE void gather(const Subtile& subtile, const Accumulators& acc) {
    UNROLL for (int v = 0; v < SUBTILE_VALUES; ++v) {
      const int value = subtile.first_value + (v < subtile.values ? v : 0);
      const int col = atom_n(0, value / ATOM_VALUES) + value_n(value % ATOM_VALUES);  // from the thread's first
      is_second[v] = PARTNER_LANE_BIT ? lane() & PARTNER_LANE_BIT : col / PAIR_DISTANCE % 2;
      sums[v] = afresh(acc[value + (is_second[v] ? -PARTNER_STEP : PARTNER_STEP)]);
    }
  }

  template <class Step, class Ops> DEVICE Real read_partner(const Partner<Step>&, const Ops& ops, Subtile subtile, int v) const {
    const int direction = PARTNER_STEP == 0 ? 0 : is_second[v] ? -1 : 1;
    subtile.n += direction * PAIR_DISTANCE, subtile.first_value += direction * PARTNER_STEP;
    const auto read = [&](const auto& input) { return ops.read(input, subtile, v); };
    Real found = Step::value(params.inputs[subtile.sibling], read, {Real(sums[v])});
    if constexpr (PARTNER_LANE_BIT > 0) found = __shfl_xor_sync(~0u, found, PARTNER_LANE_BIT);
    return Step::NEGATED_IN_FIRST_HALF && !is_second[v] ? -found : found;
  }
};

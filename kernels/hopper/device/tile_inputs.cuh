// The epilogue's tensors for one tile. They travel while it is multiplied, each by the route that `routes.py` gave it.
template <class Input> constexpr bool IS_EARLY = EARLY_INPUTS >> Input::PLACE & 1;  // into registers
template <class Input> constexpr bool IS_STAGED = Input::PLACE == STAGED_INPUT;     // into the staging buffers
template <class Input> constexpr bool IS_LATE = !IS_EARLY<Input> && !IS_STAGED<Input>;  // only as far as L2

class TileInputs {
 public:
  DEVICE TileInputs(const Params& params, const Work& work, int group, const Staging& staging)
      : params(params), work(work), group(group), staging(staging) {
    for_each_tensor(params.inputs, [&](auto input) {
      if constexpr (IS_EARLY<decltype(input)>) load_early(input);
      if constexpr (IS_LATE<decltype(input)>) warm(input);
    });
  }

  // Rounds are asked for evenly over the middle of K: all at once, they would hold up the operands.
  DEVICE void after_step(int step) {
    const int steps = work.end_step - work.first_step;
    if (asked < ROUNDS && u32(step - work.first_step) * (ROUNDS + 2) >= u32(asked + 1) * steps) ask_for_round();
  }

  DEVICE void wait_for_staged() {
    NO_UNROLL while (asked < ROUNDS) ask_for_round();
    staging.wait_for_input();
  }

  // A gated tile's second plane is the second half of the accumulators.
  DEVICE void apply_epilogue(Results (&results)[OUTPUTS], const Accumulators& acc, int index, const Round& round) const {
    Narrowed staged;
    if constexpr (STAGED_INPUT >= 0) staging.read_input(staged, index, round);
    UNROLL for (int v = 0; v < ROUND_VALUES; ++v) {
      if (v >= round.values) continue;
      const int value = round.first_value + v;
      const auto read = [&](auto input) {
        using Input = decltype(input);
        using Element = typename Input::Element;
        if constexpr (IS_EARLY<Input>) return from_word<Element>(early[Input::PLACE][slot<Input>(value)]);
        else if constexpr (IS_STAGED<Input>) return staged.element<Element>(v);
        else return input.load(work.batch, row_of(round, v), col_of(round, v));
      };
      if constexpr (PLAIN) {
        results[0][v] = acc[value];
      } else {
        Real planes[PLANES], outputs[OUTPUTS];
        UNROLL for (int plane = 0; plane < PLANES; ++plane) planes[plane] = acc[plane * (VALUES / PLANES) + value];
        epilogue(params.inputs, read, planes, outputs);
        UNROLL for (int output = 0; output < OUTPUTS; ++output) results[output][v] = outputs[output];
      }
    }
  }

 private:
  const Params& params;
  const Work& work;
  const int group;
  const Staging& staging;
  int asked = 0;
  u32 early[EARLY_PLACES][TILE_M + TILE_N];  // few slots are used. Widening an element here would wait for its load

  // Sums that need the same element share its slot.
  template <class Input> static DEVICE int slot(int value) {
    const int atom = value / ATOM_VALUES, v = value % ATOM_VALUES;
    if (Input::HAS_ROWS && Input::HAS_COLS) return value;
    return Input::HAS_ROWS ? atom_m(0, atom) + value_m(v) : Input::HAS_COLS ? atom_n(0, atom) + value_n(v) : 0;
  }

  template <class T> static DEVICE u32 to_word(T element) {
    if constexpr (same_type<T, float> || same_type<T, int>) return bits_of(element);
    else if constexpr (same_type<T, int8>) return element;
    else return element.bits;
  }

  template <class T> static DEVICE T from_word(u32 word) {
    if constexpr (same_type<T, float>) return __uint_as_float(word);
    else if constexpr (same_type<T, int> || same_type<T, int8>) return T(word);
    else return T{decltype(T::bits)(word)};
  }

  template <class Input> DEVICE void load_early(const Input& input) {
    UNROLL for (int index = 0; index < ROUNDS; ++index) {
      const Round round = round_of(work, group, index, params);
      UNROLL for (int v = 0; v < ROUND_VALUES; ++v) {
        if (v >= round.values) continue;
        early[Input::PLACE][slot<Input>(round.first_value + v)] = to_word(input.load(work.batch, row_of(round, v), col_of(round, v)));
      }
    }
  }

  template <class Input> DEVICE void warm(const Input& input) const {
    constexpr int LINE = 32, LINES = Input::HAS_COLS ? (TILE_N + LINE - 1) / LINE : 1, ROWS = Input::HAS_ROWS ? TILE_M : 1;
    NO_UNROLL for (int i = threadIdx.x % TILE_THREADS; i < ROWS * LINES; i += TILE_THREADS) {
      const int m = work.m + i / LINES, n = work.n + i % LINES * LINE;
      if (m < work.m_end && n < params.schedule.n) input.prefetch(work.batch, m, n);
    }
  }

  DEVICE void ask_for_round() {
    if (asked == 0) staging.vacate<0>();
    for_each_tensor(params.inputs, [&](auto input) {
      if constexpr (IS_STAGED<decltype(input)>) staging.copy_in(asked, round_of(work, group, asked, params), input, work.batch);
    });
    ++asked;
  }
};

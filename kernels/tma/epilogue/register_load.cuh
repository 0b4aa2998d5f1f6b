// Prefetches a thread's few elements of an input into registers, before the main loop.
template <class Input> class RegisterLoad : public EpilogueOp {
  using Tensor = typename Input::Tensor;
  using Element = typename Tensor::Element;

  u32 words[Input::ELEMENTS];  // widening an element here would wait for its load
  u32 gathered[SUBTILE_VALUES];

 public:
  using EpilogueOp::EpilogueOp;

  DEVICE void begin_tile() {
    const Tensor tensor = Input::of(params, work);
    UNROLL for (int index = 0; index < SUBTILES; ++index) {
      const Subtile subtile = subtile_of(work, index);
      UNROLL for (int v = 0; v < SUBTILE_VALUES; ++v) {
        if (v >= subtile.values) continue;
        words[Input::element(subtile.first_value + v)] = to_word(tensor.load(work.batch, subtile.row(v), subtile.col(v)));
      }
    }
  }

  DEVICE void gather(const Subtile& subtile, const Accumulators&) {
    if constexpr (ROLLED)
      UNROLL for (int v = 0; v < SUBTILE_VALUES; ++v) gathered[v] = words[Input::element(subtile.first_value + v % subtile.values)];
  }

  DEVICE Element read(const Tensor&, const Subtile& subtile, int v) const {
    const u32 word = ROLLED ? gathered[v] : words[Input::element(subtile.first_value + v)];
    if constexpr (same_type<Element, float>) return __uint_as_float(word);
    else if constexpr (same_type<Element, int> || same_type<Element, int8>) return Element(word);
    else return Element{decltype(Element::bits)(word)};
  }

 private:
  static DEVICE u32 to_word(Element element) {
    if constexpr (same_type<Element, float> || same_type<Element, int>) return bits_of(element);
    else if constexpr (same_type<Element, int8>) return element;
    else return element.bits;
  }
};

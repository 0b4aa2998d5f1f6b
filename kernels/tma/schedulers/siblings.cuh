// The siblings' tiles lie side by side along N, and each sibling starts a new tile.
template <class Base> class Siblings : public Base {
 public:
  using Base::Base;

  DEVICE bool next() {
    if (!Base::next()) return false;
    WorkTile& work = this->work;
    int sibling = 0;
    UNROLL for (int later = 1; later < SIBLINGS; ++later) sibling += work.n >= this->params.sibling_starts[later];
    work.sibling = sibling;
    work.sibling_n = this->params.sibling_widths[sibling];
    work.n -= this->params.sibling_starts[sibling];
    return true;
  }
};

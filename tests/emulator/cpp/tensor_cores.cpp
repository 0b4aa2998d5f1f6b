// wgmma and mma.sync, with the PTX ISA's fragments. In a warp, g = lane / 4 and q = lane % 4.
#include <cmath>

#include "machine.h"

namespace ptx {
using Row = std::array<b8, 32>;  // one instruction takes at most 32 bytes of K

struct Wgmma {
  int n;
  Type a_type, b_type;
  b64 a, b;  // descriptors; `a` is 0 when A comes from registers
  bool adds, a_mn_major, b_mn_major;
  int sign, issuers = 0;
  std::vector<Row> a_rows, b_rows;
  std::vector<float> product;  // 64 x n, once some thread has waited for it
};

namespace {
float element(Type type, const Row& row, int k) {
  const int bytes = bytes_of(type);
  return widen(type, bytes == 1 ? row[k] : bytes == 2 ? ((b16*)&row)[k] : ((b32*)&row)[k]);
}

// Each element is summed in the order of K whatever the shape, so that tilings agree to the bit, as they do on a GPU.
std::vector<float> multiply(Type a_type, const std::vector<Row>& a, Type b_type, const std::vector<Row>& b, int depth) {
  const size_t width = b.size();
  std::vector<float> product(a.size() * width);
  for (int k = 0; k < depth; ++k) {
    float right[256];
    for (size_t n = 0; n < width; ++n) right[n] = element(b_type, b[n], k);
    for (size_t m = 0; m < a.size(); ++m) {
      const float left = element(a_type, a[m], k);
      for (size_t n = 0; n < width; ++n) product[m * width + n] += left * right[n];
    }
  }
  return product;
}

b32 accumulate(Type type, b32 sum, float product) {
  return type == Type::s8 || type == Type::u8 ? sum + int(product) : bits(real(sum) + product);
}

// Register r of an A fragment holds 4 bytes of row g + 8 (r % 2), from byte 4 q + 16 (r / 2) of K.
void place_a_fragment(Row* rows, int lane, void* const* registers, int count) {
  for (int r = 0; r < count; ++r) memcpy(&rows[lane / 4 + 8 * (r % 2)][4 * (lane % 4) + 16 * (r / 2)], registers[r], 4);
}

// Value i of a D fragment, as an index into a row-major matrix.
int d_place(int thread, int i, int width) {
  return (thread / 32 * 16 + thread % 32 / 4 + 8 * (i / 2 % 2)) * width + 8 * (i / 4) + 2 * (thread % 4) + i % 2;
}

// The rows that a descriptor describes. With `rows` already read, bytes that have changed since become poison.
void read_operand(b64 descriptor, bool mn_major, int count, std::vector<Row>& rows) {
  const b32 start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4;
  const b32 stride = (descriptor >> 32 & 0x3FFF) << 4, span = std::array{16, 128, 64, 32}[descriptor >> 62];
  if (descriptor & 0x3FFFC000C000C000) fail("the descriptor %#llx has a base offset or a stray bit", descriptor);
  const bool again = !rows.empty();
  rows.resize(count);
  const auto read = [&](b32 offset, auto destination) {  // 8 pairs of bytes
    const b8* from = shared_bytes(*self->cta, swizzled(start + offset, span), 16, 16);
    const bool fenced = again || is_fenced(from);
    for (int i = 0; i < 8; ++i) {
      const b16 found = ((b16*)from)[i];
      const bool sound = fenced && (!again || *destination(i) == found);
      *destination(i) = sound ? found : 0xFFFF;
      if (!sound && first_suspicion.empty())  // no error yet: the rows may be padding that nothing uses
        first_suspicion = "byte " + std::to_string(from - shared_base()) + " of shared memory " +
                          (fenced ? "changed under a wgmma in flight" : "reached a wgmma with no fence.proxy.async");
    }
  };
  if (mn_major) {
    const b32 per_span = span / 2, mn_step = span == 16 ? stride : leading, k_step = span == 16 ? leading : stride;
    for (int mn = 0; mn < count; mn += 8)
      for (int k = 0; k < 16; ++k)
        read(mn % per_span * 2 + mn / per_span * mn_step + k % 8 * span + k / 8 * k_step,
             [&](int i) { return (b16*)&rows[mn + i] + k; });
  } else {
    for (int mn = 0; mn < count; ++mn)
      for (int half = 0; half < 2; ++half)
        read(mn % 8 * span + mn / 8 * stride + half * (span == 16 ? leading : 16),
             [&](int i) { return (b16*)&rows[mn] + 8 * half + i; });
  }
}

void read_operands(Wgmma& op) {
  if (op.a) read_operand(op.a, op.a_mn_major, 64, op.a_rows);
  read_operand(op.b, op.b_mn_major, op.n, op.b_rows);
}

// The first thread to issue an instruction reads its operands. The others must agree with it.
Wgmma& issue(const Wgmma& own, int k, Registers d) {
  if (k * bytes_of(own.a_type) != 32 || int(d.size()) != own.n / 2) fail("a wgmma has the wrong K or register count");
  Warpgroup& group = self->cta->warpgroups[self->index / 128];
  const size_t order = self->accumulations.work.size();
  std::shared_ptr<Wgmma> op = group.partly_issued[order];
  if (!op) read_operands(*(group.partly_issued[order] = op = std::make_shared<Wgmma>(own)));
  if (op->n != own.n || op->a != own.a || op->b != own.b || op->adds != own.adds)
    fail("the threads of a warpgroup issued different wgmmas");
  if (++op->issuers == 128) group.partly_issued.erase(order), wake(group.waiters);
  self->accumulations.work.push_back({op, d});
  return *op;
}

void retire(Accumulation& share) {
  Wgmma& op = *share.wgmma;
  while (op.issuers < 128)
    sleep_in(self->cta->warpgroups[self->index / 128].waiters, "waits for its warpgroup to issue a wgmma");
  if (op.product.empty()) {
    read_operands(op);
    op.product = multiply(op.a_type, op.a_rows, op.b_type, op.b_rows, 32 / bytes_of(op.a_type));
  }
  const b32 kept_bits = op.a_type == Type::e4m3 || op.a_type == Type::e5m2 ? ~0x3FFu : ~0u;  // FP8 sums keep 13 bits
  for (int i = 0; i < op.n / 2; ++i) {
    b32& sum = *(b32*)share.registers[i];
    sum = accumulate(op.a_type, op.adds ? sum : 0, op.sign * op.product[d_place(self->index % 128, i, op.n)]) & kept_bits;
  }
  share = {};
}

struct Fragments { void* const *d, *const *a, *const *b, *const *c; };
Fragments& fragments_of(Thread& thread) { return *(Fragments*)thread.contribution; }

// A register holds one double: A's r is (row g + 8 (r % slabs), k = q + 4 (r / slabs)), and B's (k = q + 4 r, column g).
void mma_doubles(Thread* lanes, int m, int depth) {
  const int slabs = m / 8;
  double sums[32][4];
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 2 * slabs; ++i) {
      double& sum = sums[lane][i] = *(double*)fragments_of(lanes[lane]).c[i];
      for (int k = 0, column = 2 * (lane % 4) + i % 2; k < depth; ++k)
        sum = std::fma(*(double*)fragments_of(lanes[lane / 4 * 4 + k % 4]).a[k / 4 * slabs + i / 2],
                       *(double*)fragments_of(lanes[4 * column + k % 4]).b[k / 4], sum);
    }
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 2 * slabs; ++i) *(double*)fragments_of(lanes[lane]).d[i] = sums[lane][i];
}
}  // namespace

void wgmma(int n, int k, Type a_type, Type b_type, Registers d, b64 a, b64 b, bool adds, int sign, bool a_mn_major,
           bool b_mn_major) {
  if (!a) fail("a wgmma's descriptor of A is zero");
  issue({n, a_type, b_type, a, b, adds, a_mn_major, b_mn_major, sign}, k, d);
}

void wgmma(int n, int k, Type a_type, Type b_type, Registers d, Registers a, b64 b, bool adds, int sign, bool,
           bool b_mn_major) {
  Wgmma& op = issue({n, a_type, b_type, 0, b, adds, false, b_mn_major, sign}, k, d);
  op.a_rows.resize(64);
  place_a_fragment(&op.a_rows[self->index % 128 / 32 * 16], lane(), a.begin(), 4);
}

void wgmma_commit() { self->accumulations.commit(); }

void wgmma_wait(b32 groups_left) {
  elect(~0u);
  self->accumulations.wait(groups_left, retire);
}

void mma(int m, int k, Type a_type, Type b_type, Registers d, Registers a, Registers b, Registers c) {
  const size_t per_register = std::max(4 / bytes_of(a_type), 1);
  if (a.size() * per_register * 32 != size_t(m * k) || b.size() * per_register * 32 != size_t(8 * k))
    fail("an mma has the wrong number of registers");
  Fragments own{d.begin(), a.begin(), b.begin(), c.begin()};
  gather(~0u, "mma", &own, [&](Thread* lanes, b32 members) {
    if (~members) fail("mma needs a whole warp");
    if (a_type == Type::f64) return mma_doubles(lanes, m, k);
    std::vector<Row> a_rows(16), b_rows(8);
    for (int lane = 0; lane < 32; ++lane) {
      place_a_fragment(a_rows.data(), lane, fragments_of(lanes[lane]).a, a.size());
      for (size_t r = 0; r < b.size(); ++r)
        memcpy(&b_rows[lane / 4][4 * (lane % 4) + 16 * r], fragments_of(lanes[lane]).b[r], 4);
    }
    const std::vector<float> product = multiply(a_type, a_rows, b_type, b_rows, k);
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 4; ++i) {
        const Fragments& theirs = fragments_of(lanes[lane]);
        *(b32*)theirs.d[i] = accumulate(a_type, *(b32*)theirs.c[i], product[d_place(lane, i, 8)]);
      }
  });
}

// m16n8k128 with and.popc. A's register r holds word q of row g + 8 r, and B's word q of column g.
void mma_bits(Registers d, Registers a, Registers b, Registers c) {
  Fragments own{d.begin(), a.begin(), b.begin(), c.begin()};
  gather(~0u, "mma", &own, [&](Thread* lanes, b32 members) {
    if (~members) fail("mma needs a whole warp");
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 4; ++i) {
        b32 count = *(b32*)fragments_of(lanes[lane]).c[i];
        for (int q = 0, column = 2 * (lane % 4) + i % 2; q < 4; ++q)
          count += __builtin_popcount(*(b32*)fragments_of(lanes[lane / 4 * 4 + q]).a[i / 2] &
                                      *(b32*)fragments_of(lanes[4 * column + q]).b[0]);
        *(b32*)fragments_of(lanes[lane]).d[i] = count;
      }
  });
}
}  // namespace ptx

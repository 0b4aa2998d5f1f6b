// Everything that threads wait on: their warp, named and cluster barriers, mbarriers and registers.
#include "machine.h"

namespace ptx {
namespace {
constexpr b64 MBARRIER_MARK = 0xFFFFBA44FFFFBA44;  // kept in its 8 bytes, to notice when they are overwritten
constexpr int MBARRIER_LIMIT = 1 << 20;

void advance_if_complete(Barrier& barrier) {
  if (!barrier.arrived || barrier.arrived < barrier.expected || barrier.bytes) return;
  barrier.arrived = 0, ++barrier.phase;
  wake(barrier.waiters);
}

Barrier& mbarrier(Cta& cta, b32 address) {
  if (*(b64*)shared_bytes(cta, address, 8, 8) != MBARRIER_MARK)
    fail("the mbarrier at byte %u of CTA %u is not initialised, or was overwritten", offset_of(address) - SHARED_START,
         cta.index);
  return cta.mbarriers[offset_of(address)];
}

struct Exchange { b64 value; b32 source_lane; b64 result; };
Exchange& exchange_of(Thread& thread) { return *(Exchange*)thread.contribution; }

template <class Visit> void for_lanes(Thread* lanes, b32 mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(lanes[__builtin_ctz(mask)]);
}
}  // namespace

// Waits for the live lanes of `mask`. The last to come runs `finish`, which sees every lane's contribution.
void gather(b32 mask, const char* name, void* contribution, const std::function<void(Thread*, b32)>& finish) {
  Warp& warp = *self->warp;
  const b32 own = 1u << lane();
  if (!(mask & own)) fail("a lane is missing from its own mask %#x", mask);
  self->collective = name, self->contribution = contribution, warp.gathered |= own;
  while (warp.gathered & own) {
    if (const b32 members = mask & warp.live; members & ~warp.gathered) {
      sleep_in(warp.waiters, "waits for the rest of its warp");
    } else {
      for_lanes(warp.lanes, members, [&](Thread& other) {
        if (other.collective != name) fail("the warp diverged between %s and %s", name, other.collective);
      });
      finish(warp.lanes, members);
      warp.gathered &= ~members;
      wake(warp.waiters);
    }
  }
}

b64 shuffle(b32 mask, b64 value, b32 source_lane) {
  Exchange own{value, source_lane, 0};
  gather(mask, "a shuffle", &own, [](Thread* lanes, b32 members) {
    for_lanes(lanes, members, [&](Thread& thread) {
      Exchange& taker = exchange_of(thread);
      taker.result = members >> taker.source_lane & 1 ? exchange_of(lanes[taker.source_lane]).value : ~0ull;
    });
  });
  return own.result;
}

b32 ballot(b32 mask, bool vote) {
  Exchange own{b64(vote) << lane(), 0, 0};
  gather(mask, "a vote or a sync", &own, [](Thread* lanes, b32 members) {
    b32 votes = 0;
    for_lanes(lanes, members, [&](Thread& thread) { votes |= exchange_of(thread).value; });
    for_lanes(lanes, members, [&](Thread& thread) { exchange_of(thread).result = votes; });
  });
  return own.result;
}

b32 elect(b32 mask) { return __builtin_ctz(ballot(mask, true)); }

void named_barrier(b32 id, b32 threads, bool waits) {
  if (id >= 16 || threads % 32) fail("there is no named barrier %u for %u threads", id, threads);
  Barrier& barrier = self->cta->named[id];
  b32 phase;
  gather(~0u, "a named barrier", &phase, [&](Thread* lanes, b32 members) {  // the hardware counts whole warps
    const int warps = threads ? threads / 32 : self->cta->live_warps;
    if (barrier.arrived && barrier.expected != warps)
      fail("named barrier %u is used for %d and for %d warps at once", id, barrier.expected, warps);
    for_lanes(lanes, members, [&](Thread& thread) { *(b32*)thread.contribution = barrier.phase; });
    barrier.expected = warps, barrier.counts_live_warps = !threads, ++barrier.arrived;
    advance_if_complete(barrier);
  });
  while (waits && barrier.phase == phase) sleep_in(barrier.waiters, "waits on named barrier %u", id);
}

void cluster_arrive() {
  Barrier& barrier = self->cta->cluster->barrier;
  if (self->cluster_phase++ != barrier.phase) fail("a thread arrived twice on the cluster's barrier");
  ++barrier.arrived;
  advance_if_complete(barrier);
}

void cluster_wait() {
  Barrier& barrier = self->cta->cluster->barrier;
  while (barrier.phase < self->cluster_phase) sleep_in(barrier.waiters, "waits on the cluster's barrier");
}

// Barriers over "all threads" stop counting those that exit.
void leave_barriers(Thread& thread) {
  Barrier& cluster = thread.cta->cluster->barrier;
  --cluster.expected, cluster.arrived -= thread.cluster_phase > cluster.phase;
  advance_if_complete(cluster);
  thread.warp->live &= ~(1u << lane());
  wake(thread.warp->waiters);
  if (thread.warp->live) return;
  --thread.cta->live_warps;
  for (Barrier& barrier : thread.cta->named)
    if (barrier.counts_live_warps) --barrier.expected, advance_if_complete(barrier);
}

void mbarrier_init(b32 address, b32 count) {
  if (count < 1 || count >= MBARRIER_LIMIT) fail("an mbarrier cannot count %u arrivals", count);
  *(b64*)shared_bytes(owner(Space::shared, address), address, 8, 8) = MBARRIER_MARK;
  (self->cta->mbarriers[offset_of(address)] = {}).expected = count;
}

void mbarrier_update(Space space, b32 address, b32 arrivals, b32 expected_bytes) {
  maybe_yield();
  Barrier& barrier = mbarrier(owner(space, address), address);
  barrier.bytes += expected_bytes, barrier.arrived += arrivals;
  if (barrier.arrived > barrier.expected || barrier.bytes >= MBARRIER_LIMIT)
    fail("the mbarrier at byte %u got too many arrivals or bytes in one phase", offset_of(address) - SHARED_START);
  advance_if_complete(barrier);
  maybe_yield();
}

void complete_arrival(Cta& cta, b32 address) {
  Barrier& barrier = mbarrier(cta, address);
  if (++barrier.arrived > barrier.expected) fail("copies made too many arrivals on an mbarrier in one phase");
  advance_if_complete(barrier);
}

void complete_bytes(Cta& cta, b32 address, b32 bytes) {
  Barrier& barrier = mbarrier(cta, address);
  barrier.bytes -= bytes;
  advance_if_complete(barrier);
}

// A first failure returns, since the caller may only be peeking. A second one in a row sleeps.
bool mbarrier_try_wait(b32 address, b32 parity) {
  if (parity > 1) fail("a parity is 0 or 1, not %u", parity);
  Barrier& barrier = mbarrier(owner(Space::shared, address), address);
  if (self->failed_wait == address && barrier.phase % 2 == parity)
    sleep_in(barrier.waiters, "waits on the mbarrier at byte %u, in phase %u", offset_of(address) - SHARED_START,
             barrier.phase);
  self->failed_wait = barrier.phase % 2 == parity ? address : 0;
  return !self->failed_wait;
}

void setmaxnreg(b32 count, bool increases) {
  Cta& cta = *self->cta;
  Warp& warp = *self->warp;
  if (elect(~0u) == lane()) {
    if (count < 24 || count > 256 || count % 8 || (increases ? count < warp.registers : count > warp.registers))
      fail("setmaxnreg cannot go from %u to %u registers", warp.registers, count);
    while (warp.registers + cta.free_registers < count)
      sleep_in(cta.register_waiters, "waits in setmaxnreg for %u registers, over the CTA's budget", count);
    cta.free_registers += std::exchange(warp.registers, count) - count;
    wake(cta.register_waiters);
  }
  elect(~0u);
}
}  // namespace ptx

// Runs a grid: each thread is a fiber, and a seeded scheduler interleaves warps and asynchronous work.
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>

#include "machine.h"

namespace ptx {
namespace {
constexpr int FRUITLESS_POLLS = 20000;  // so many rounds in which only spinning threads ran make a deadlock
constexpr int FAULTS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};

jmp_buf scheduler, abandon;
std::string failure;
b64 random_state;
std::vector<std::unique_ptr<Fiber>> fibers;
std::vector<Fiber*> idle_fibers;
std::vector<b8*> idle_shared;
std::vector<std::unique_ptr<Cta>> ctas;
std::vector<Warp*> ready_warps, stalled_warps;  // a stalled one runs only when no other can
std::vector<std::function<void()>> pending;
Waiters pollers;
b32 running_ctas, fruitless_polls;

template <class T> T take_any(std::vector<T>& items) {
  std::swap(items[random_below(items.size())], items.back());
  T item = std::move(items.back());
  items.pop_back();
  return item;
}

void make_ready(Thread& thread) {
  if (!thread.warp->ready) ready_warps.push_back(thread.warp);
  thread.warp->ready |= 1u << thread.index % 32;
  thread.awaited = nullptr;
}

void suspend() {
  if (!_setjmp(self->fiber->resume)) _longjmp(scheduler, 1);
}

void exit_thread() {
  Cta& cta = *self->cta;
  executing("its exit");
  if (self->stores.finished < self->stores.work.size()) fail("a bulk store may still be reading shared memory");
  if (self->accumulations.finished < self->accumulations.work.size()) fail("a wgmma is still in flight");
  leave_barriers(*self);
  idle_fibers.push_back(std::exchange(self->fiber, nullptr));
  self->copies = {}, self->stores = {}, self->accumulations = {};
  fruitless_polls = 0;
  if (--cta.live_threads) return;
  idle_shared.push_back(std::exchange(cta.shared, nullptr));
  cta.writes = {};
  --running_ctas;
}

// Contexts only give a fiber its stack. Switching is by longjmp, which makes no system call.
void fiber_main() {
  if (_setjmp(fibers.back()->start)) kernel.entry(kernel.parameters), exit_thread();
  _longjmp(scheduler, 1);
}

void add_fiber() {
  if (fibers.size() == STACK_COUNT) fail("the emulator has too few stacks for so many resident threads");
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks + fibers.size() * STACK_BYTES, 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  idle_fibers.push_back(fibers.emplace_back(new Fiber).get());
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void run(Thread& thread) {
  const bool starts = !thread.fiber;
  if (starts) {
    if (idle_fibers.empty()) add_fiber();
    thread.fiber = idle_fibers.back(), idle_fibers.pop_back();
  }
  self = &thread;
  if (!_setjmp(scheduler)) _longjmp(starts ? thread.fiber->start : thread.fiber->resume, 1);
  self = nullptr;
}

void start_cta(const std::shared_ptr<Cluster>& cluster) {
  Cta& cta = *ctas.emplace_back(new Cta);
  cta.index = ctas.size() - 1, cta.rank = cluster->ctas.size(), cta.cluster = cluster;
  cta.live_threads = kernel.threads, cta.live_warps = (kernel.threads + 31) / 32;
  cta.shared = idle_shared.back(), idle_shared.pop_back();
  memset(cta.shared, POISON, kernel.smem_bytes);
  cta.writes.resize(kernel.smem_bytes / 16 + 1), cta.threads.resize(kernel.threads), cta.warps.resize(cta.live_warps);
  const b32 sharers = kernel.module->max_threads * std::max(kernel.module->min_ctas_per_sm, 1);
  b32 slowness = 0;
  for (b32 index = 0, lag = random_below(3); index < kernel.threads; ++index) {
    Thread& thread = cta.threads[index];
    Warp& warp = cta.warps[index / 32];
    if (index % 128 == 0) slowness = 1 << (lag + random_below(4));
    if (index % 32 == 0) {
      warp.lanes = &thread, warp.slowness = slowness << random_below(2);
      warp.registers = std::min(255u, 65536 / sharers / 8 * 8);
    }
    thread.cta = &cta, thread.warp = &warp, thread.index = index;
    warp.live |= 1u << index % 32;
    make_ready(thread);
  }
  if (!random_below(4))  // it starts long after its peers
    for (b32 warp = 0; warp < cta.live_warps; ++warp) stalled_warps.push_back(ready_warps.back()), ready_warps.pop_back();
  cluster->ctas.push_back(&cta), cluster->barrier.expected += kernel.threads;
  ++running_ctas;
}

[[noreturn]] void report_deadlock() {
  std::string report, previous;
  for (const auto& cta : ctas)
    for (const Thread& thread : cta->threads) {
      if (!thread.awaited) continue;
      char awaited[160];
      snprintf(awaited, sizeof awaited, thread.awaited, thread.awaited_values[0], thread.awaited_values[1]);
      const std::string who = "\n  CTA " + std::to_string(cta->index);
      if (std::exchange(previous, who + awaited) != who + awaited)
        report += who + ", from thread " + std::to_string(thread.index) + ": " + awaited;
    }
  fail("deadlock%s", report.c_str());
}

void run_grid() {
  // How often asynchronous work gets a turn while threads could run: in some launches, next to never.
  const b32 work_period = std::array{2, 32, 1 << 30}[random_below(3)];
  const b32 stall_period = std::array{4, 16, 256}[random_below(3)];
  while (ctas.size() < kernel.grid || running_ctas || !pending.empty()) {
    if (ctas.size() < kernel.grid && running_ctas + kernel.cluster <= kernel.resident) {
      const auto cluster = std::make_shared<Cluster>();
      while (cluster->ctas.size() < kernel.cluster) start_cta(cluster);
    } else if (ready_warps.empty() && !stalled_warps.empty() && (pending.empty() || !random_below(8))) {
      ready_warps.push_back(take_any(stalled_warps));
    } else if (!pending.empty() && (ready_warps.empty() || !random_below(work_period))) {
      take_any(pending)();
      fruitless_polls = 0;
    } else if (ready_warps.empty()) {
      if (pollers.empty() || ++fruitless_polls > FRUITLESS_POLLS) report_deadlock();
      wake(pollers);
    } else if (Warp* warp = take_any(ready_warps); random_below(warp->slowness)) {
      ready_warps.push_back(warp);
    } else if (!random_below(stall_period)) {
      stalled_warps.push_back(warp);
    } else {
      const b32 lanes = std::exchange(warp->ready, 0), flip = random_below(32);
      for (b32 step = 0; step < 32; ++step)
        if (lanes >> (step ^ flip) & 1) run(warp->lanes[step ^ flip]);
      if (!random_below(16)) wake(pollers);
    }
  }
}

void on_fault(int signal, siginfo_t* info, void*) {
  if (signal == SIGFPE) fail("an integer was divided by zero");
  fail("%s at %p", strsignal(signal), info->si_addr);
}

b8* reserve(size_t bytes) {
  return (b8*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

void reset(const Launch& description) {
  if (!stacks) stacks = reserve(STACK_BYTES * STACK_COUNT), shared_slots = reserve(SHARED_SLOT_BYTES * SHARED_SLOT_COUNT);
  kernel = description, random_state = description.seed, self = nullptr, running_ctas = fruitless_polls = 0;
  failure.clear(), first_suspicion.clear();
  ctas.clear(), ready_warps.clear(), stalled_warps.clear(), pending.clear(), pollers.clear();
  idle_fibers.clear(), idle_shared.clear();
  for (size_t index = fibers.size(); index--;) idle_fibers.push_back(fibers[index].get());
  // Each CTA's memory lies well inside its slot, so that a miss on either side is seen as one.
  for (size_t slot = SHARED_SLOT_COUNT; slot--;) idle_shared.push_back(shared_slots + slot * SHARED_SLOT_BYTES + 65536);
}
}  // namespace

b32 random_below(b32 bound) {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
  return (random_state >> 32) * bound >> 32;
}

void sleep_in(Waiters& waiters, const char* awaited, b32 first, b32 second) {
  self->awaited = awaited, self->awaited_values[0] = first, self->awaited_values[1] = second;
  waiters.push_back(self);
  suspend();
}

void wake(Waiters& waiters) {
  for (Thread* thread : waiters) make_ready(*thread);
  waiters.clear();
}

void maybe_yield() {
  if (random_below(2)) make_ready(*self), suspend();
}

void poll() { sleep_in(pollers, "spins on memory"); }
void later(std::function<void()> work) { pending.push_back(std::move(work)); }
void executing(const char* opcode) { self->opcode = opcode; }

void fail(const char* format, ...) {
  char text[4000];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  failure = text;
  if (self)
    failure += " (CTA " + std::to_string(self->cta->index) + ", thread " + std::to_string(self->index) +
               ", at or after " + self->opcode + ")";
  _longjmp(abandon, 1);
}

Index thread_index() { return {self->index, 0, 0}; }
Index block_index() { return {self->cta->index, 0, 0}; }
Index block_size() { return {kernel.threads, 1, 1}; }
Index grid_size() { return {kernel.grid, 1, 1}; }
b32 lane() { return self->index % 32; }

b64 special_register(const char* name) {
  if (!strcmp(name, "laneid")) return lane();
  if (!strcmp(name, "cluster_ctarank")) return self->cta->rank;
  if (!strcmp(name, "clusterid.x")) return self->cta->index / kernel.cluster;
  fail("the emulator has no register %%%s", name);
}

// Runs a kernel to its end, and returns what went wrong, or an empty string.
extern "C" const char* launch(const Launch* description) {
  reset(*description);
  struct sigaction handler = {}, previous[std::size(FAULTS)];
  handler.sa_sigaction = on_fault, handler.sa_flags = SA_SIGINFO | SA_NODEFER;
  for (size_t i = 0; i < std::size(FAULTS); ++i) sigaction(FAULTS[i], &handler, &previous[i]);
  if (!_setjmp(abandon)) run_grid();
  for (size_t i = 0; i < std::size(FAULTS); ++i) sigaction(FAULTS[i], &previous[i], nullptr);
  return failure.c_str();
}

extern "C" const char* suspicion() { return first_suspicion.c_str(); }
}  // namespace ptx

// The state of the emulated GPU during one launch.
#pragma once
#include <setjmp.h>

#include <array>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ptx.h"

namespace ptx {
constexpr b32 SHARED_START = 1024;  // the address of dynamic shared memory: the driver keeps what is below
constexpr int RANK_SHIFT = 24;      // a shared address holds its CTA's rank in the cluster
constexpr b8 POISON = 0xFF;         // a NaN in every floating-point type
constexpr size_t PARAMETER_BYTES = 4096;
constexpr size_t STACK_BYTES = 128 * 1024 + 320, STACK_COUNT = 1 << 17;  // staggered, to spread over the host's cache
constexpr size_t SHARED_SLOT_BYTES = 512 * 1024, SHARED_SLOT_COUNT = 1024;

struct Launch {
  void (*entry)(const void* parameters);
  const Module* module;
  const b8* parameters;
  const std::array<b64, 2>* allocations;
  b32 allocation_count, grid, threads, smem_bytes, cluster, resident, capability, seed;
};

struct Thread;
struct Cta;
struct Wgmma;
using Waiters = std::vector<Thread*>;

// Asynchronous work that a thread commits in groups, and later waits for.
template <class Work> struct Groups {
  std::vector<Work> work;
  std::vector<size_t> ends;
  size_t finished = 0;

  void commit() { ends.push_back(work.size()); }
  size_t due(b32 groups_left) const { return ends.size() > groups_left ? ends[ends.size() - 1 - groups_left] : 0; }
  template <class Finish> void wait(b32 groups_left, Finish finish) {
    for (const size_t end = due(groups_left); finished < end; ++finished) finish(work[finished]);
  }
};

struct Chunk {  // up to 16 bytes on their way between global and shared memory
  b8 *shared, *global;
  b32 bytes;
  b8 data[16];
};
using Chunks = std::shared_ptr<std::vector<Chunk>>;

struct Accumulation {  // a thread's share of a wgmma
  std::shared_ptr<Wgmma> wgmma;
  std::vector<void*> registers;
};

struct Warp {
  Thread* lanes;
  b32 live = 0, ready = 0, gathered = 0;  // masks of lanes
  b32 slowness, registers;
  Waiters waiters;
};

struct Fiber { jmp_buf start, resume; };

struct Thread {
  Cta* cta;
  Warp* warp;
  b32 index;
  Fiber* fiber = nullptr;  // null before it starts and after it ends
  const char* opcode = "";
  const char* awaited = nullptr;  // a format of `awaited_values`, for the report of a deadlock
  b32 awaited_values[2];
  const char* collective;
  void* contribution;
  b32 failed_wait = 0, cluster_phase = 0;
  b64 fenced_at = 0;
  bool waited_for_earlier_grids = false;
  Groups<Chunk> copies;
  Groups<Chunks> stores;
  Groups<Accumulation> accumulations;
};

struct Barrier {  // named, cluster-wide or in memory
  int expected = 0, arrived = 0, bytes = 0;
  b32 phase = 0;
  bool counts_live_warps = false;
  Waiters waiters;
};

struct Warpgroup {
  std::map<size_t, std::shared_ptr<Wgmma>> partly_issued;
  Waiters waiters;
};

struct Cluster {
  std::vector<Cta*> ctas;
  Barrier barrier;
};

struct Write { Thread* thread; b64 time; };

struct Cta {
  b32 index, rank, live_threads, live_warps, free_registers = 0;
  std::shared_ptr<Cluster> cluster;
  b8* shared;                 // null once it has exited
  std::vector<Write> writes;  // the last ordinary store to each 16 bytes
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  Warpgroup warpgroups[8];
  Barrier named[16];
  std::map<b32, Barrier> mbarriers;
  Waiters register_waiters;
};

inline Launch kernel;
inline Thread* self;  // null while asynchronous work lands
inline b8 *stacks, *shared_slots;
inline std::string first_suspicion;

// scheduler.cpp
b32 random_below(b32 bound);
void sleep_in(Waiters& waiters, const char* awaited, b32 first = 0, b32 second = 0);
void wake(Waiters& waiters);
void maybe_yield();
void later(std::function<void()> work);

// barriers.cpp
void gather(b32 mask, const char* name, void* contribution, const std::function<void(Thread* lanes, b32 mask)>& finish);
void complete_arrival(Cta& cta, b32 barrier);
void complete_bytes(Cta& cta, b32 barrier, b32 bytes);
void leave_barriers(Thread& thread);

// memory.cpp
Cta& owner(Space space, b32 address);
b8* shared_bytes(Cta& cta, b32 address, b32 bytes, b32 alignment);
b8* global_bytes(b64 address, b32 bytes, b32 alignment);
void note_write(Cta& cta, const b8* to, b32 bytes, Thread* writer);
bool is_fenced(const b8* from);
inline b32 offset_of(b32 address) { return address & ((1 << RANK_SHIFT) - 1); }
inline b32 swizzled(b32 address, b32 span_bytes) { return address ^ (address >> 3 & (span_bytes - 16)); }

// numbers.cpp
int bytes_of(Type type);
}  // namespace ptx

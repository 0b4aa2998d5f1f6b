// Addresses and their checks, and the loads and stores that end at once.
#include "machine.h"

namespace ptx {
namespace {
b64 clock = 0;  // orders stores and proxy fences

bool within(b64 address, const void* begin, size_t bytes) { return address - b64(begin) < bytes; }
bool is_shared(b64 address) { return within(address, shared_slots, SHARED_SLOT_BYTES * SHARED_SLOT_COUNT); }

// A load or a store in plain C++.
void check_access(b64 address, size_t bytes, b32 alignment, bool writes) {
  const Module& module = *kernel.module;
  if (within(address, stacks, STACK_BYTES * STACK_COUNT) || within(address, kernel.parameters, PARAMETER_BYTES) ||
      within(address, module.begin, module.end - module.begin))
    return;
  if (!is_shared(address)) return void(global_bytes(address, bytes, alignment));
  const b8* at = shared_bytes(*self->cta, shared_address((b8*)address), bytes, alignment);
  if (writes) note_write(*self->cta, at, bytes, self);
}

struct MatrixRow { b32 address; void* const* registers; };
}  // namespace

b8* shared_base() { return self->cta->shared; }

b32 shared_address(const void* pointer) {
  if (!is_shared(b64(pointer))) fail("%p is not in shared memory", pointer);
  return mapa((const b8*)pointer - shared_base() + SHARED_START, self->cta->rank);
}

b8* generic_address(b32 address) { return shared_bytes(owner(Space::shared, address), address, 0, 1); }

b32 mapa(b32 address, b32 rank) {
  if (rank >= kernel.cluster) fail("a cluster of %u has no rank %u", kernel.cluster, rank);
  return rank << RANK_SHIFT | offset_of(address);
}

Cta& owner(Space space, b32 address) {
  const b32 rank = address >> RANK_SHIFT;
  if (space == Space::shared ? rank != self->cta->rank : rank >= kernel.cluster)
    fail("the shared address %#x is out of this instruction's reach", address);
  return *self->cta->cluster->ctas[rank];
}

b8* shared_bytes(Cta& cta, b32 address, b32 bytes, b32 alignment) {
  const int offset = offset_of(address) - SHARED_START;
  if (!cta.shared) fail("byte %d of the shared memory of CTA %u was accessed after that CTA exited", offset, cta.index);
  if (offset < 0 || offset + bytes > kernel.smem_bytes)
    fail("%u bytes at byte %d are outside the %u of shared memory", bytes, offset, kernel.smem_bytes);
  if (offset & (alignment - 1)) fail("byte %d of shared memory is misaligned: it must be a multiple of %u", offset, alignment);
  return cta.shared + offset;
}

b8* global_bytes(b64 address, b32 bytes, b32 alignment) {
  if (kernel.capability >= 90 && !self->waited_for_earlier_grids)
    fail("global memory was accessed before griddepcontrol.wait");
  if (address & (alignment - 1)) fail("the global address %#llx is misaligned: it must be a multiple of %u", address, alignment);
  bool allocated = !kernel.allocation_count;
  for (b32 i = 0; i < kernel.allocation_count && !allocated; ++i)
    allocated = kernel.allocations[i][0] <= address && address + bytes <= kernel.allocations[i][1];
  if (!allocated) fail("%u bytes at the global address %#llx are outside every allocation", bytes, address);
  return (b8*)address;
}

b8* locate(Space space, b64 address, b32 bytes, bool writes) {
  if (space == Space::global) return global_bytes(address, bytes, bytes);
  if (space == Space::generic) return check_access(address, bytes, bytes, writes), (b8*)address;
  Cta& cta = owner(space, address);
  b8* at = shared_bytes(cta, address, bytes, bytes);
  if (writes) note_write(cta, at, bytes, self);
  return at;
}

void load(Space space, b64 address, int bytes, Registers to) {
  const b8* from = locate(space, address, bytes * to.size(), false);
  for (void* target : to) memcpy(target, from, bytes), from += bytes;
}

void store(Space space, b64 address, int bytes, Registers from) {
  b8* to = locate(space, address, bytes * from.size(), true);
  for (void* source : from) memcpy(to, source, bytes), to += bytes;
}

// ldmatrix and stmatrix: lane 8i + r gives the address of row r of matrix i, which lives in everyone's register i.
void move_matrices(bool loads, bool transposed, b32 row_address, Registers registers) {
  MatrixRow own{row_address, registers.begin()};
  gather(~0u, "ldmatrix or stmatrix", &own, [&](Thread* lanes, b32 members) {
    if (~members) fail("ldmatrix and stmatrix need a whole warp");
    const auto of = [&](int lane) { return (MatrixRow*)lanes[lane].contribution; };
    for (b32 matrix = 0; matrix < registers.size(); ++matrix)
      for (int row = 0; row < 8; ++row) {
        b16* in_memory = (b16*)locate(Space::shared, of(8 * matrix + row)->address, 16, !loads);
        for (int column = 0; column < 8; ++column) {
          const int place = transposed ? 8 * column + row : 8 * row + column;
          b16& in_register = ((b16*)of(place / 2)->registers[matrix])[place % 2];
          (loads ? in_register : in_memory[column]) = loads ? in_memory[column] : in_register;
        }
      }
  });
}

// TMA and wgmma see an ordinary store only after a proxy fence, by the writer or by the reader.
void note_write(Cta& cta, const b8* to, b32 bytes, Thread* writer) {
  for (size_t offset = to - cta.shared, end = offset + bytes; offset < end; offset += 16)
    cta.writes[offset / 16] = {writer, ++clock};
}

void fence_proxy_async() { self->fenced_at = ++clock; }

bool is_fenced(const b8* from) {
  const Write& write = self->cta->writes[(from - shared_base()) / 16];
  return !write.thread || write.thread->fenced_at > write.time || self->fenced_at > write.time;
}

void wait_for_earlier_grids() { self->waited_for_earlier_grids = true; }

#define HOOK(size, ...)                                                                                 \
  extern "C" void __asan_load##size##_noabort(b64 at, size_t n) { check_access(at, __VA_ARGS__, false); } \
  extern "C" void __asan_store##size##_noabort(b64 at, size_t n) { check_access(at, __VA_ARGS__, true); }
HOOK(1, 1, 1) HOOK(2, 2, 2) HOOK(4, 4, 4) HOOK(8, 8, 8) HOOK(16, 16, 16) HOOK(N, n, 1)
extern "C" void __asan_handle_no_return() {}
}  // namespace ptx

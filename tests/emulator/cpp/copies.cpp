// Asynchronous copies. A destination is poisoned when its copy is issued, and filled as late as the protocol allows.
#include "machine.h"

namespace ptx {
namespace {
struct TensorMap {  // as tensor_maps.py packs it
  b64 address, extents[5], strides_bytes[5];
  b32 box[5], rank, element_bytes, swizzle_bytes, rounds_to_tf32, magic;

  b32 box_bytes() const { return box[0] * box[1] * box[2] * box[3] * box[4] * element_bytes; }
};

const TensorMap& map_at(b64 address) {
  if (address - b64(kernel.parameters) >= PARAMETER_BYTES || address % 64)
    fail("a tensor map must be a 64-byte aligned part of the __grid_constant__ parameter");
  const TensorMap& map = *(const TensorMap*)address;
  if (map.magic != 0x7E4502) fail("byte %llu of the parameters holds no tensor map", address - b64(kernel.parameters));
  return map;
}

const TensorMap& checked_map(b64 address, Registers coordinates) {
  const TensorMap& map = map_at(address);
  if (map.rank != coordinates.size()) fail("a map of rank %u was given %zu coordinates", map.rank, coordinates.size());
  if (const int inner = *(int*)*coordinates.begin(); inner * map.element_bytes % 16)
    fail("the inner TMA coordinate %d is not a multiple of 16 bytes", inner);
  if (map.swizzle_bytes > 16 && map.box[0] * map.element_bytes != map.swizzle_bytes)
    fail("the emulator has no box that is narrower than its swizzle");
  return map;
}

// Visits each 16 bytes of a box with its offset in the tile, its global address, and how much of it is in bounds.
template <class Visit> void walk_box(const TensorMap& map, Registers coordinates, b32 tile, Visit visit) {
  const b32 step = 16 / map.element_bytes;
  for (b32 offset = 0; offset < map.box_bytes(); offset += 16) {
    b64 address = map.address;
    s64 elements = step;
    for (b32 axis = 0, rest = offset / map.element_bytes; axis < map.rank; rest /= map.box[axis++]) {
      const s64 place = s64(*(int*)coordinates.begin()[axis]) + rest % map.box[axis], left = map.extents[axis] - place;
      address += place * map.strides_bytes[axis];
      elements = place < 0 || left <= 0 ? 0 : axis ? elements : std::min(elements, left);
    }
    visit(swizzled(tile + offset, map.swizzle_bytes) - tile, address, elements * map.element_bytes);
  }
}

b32 tile_alignment(const TensorMap& map) { return 8 * map.swizzle_bytes; }

void deliver(Cta& cta, b32 to, b32 alignment, const std::vector<b8>& data, b32 barrier) {
  b8* target = shared_bytes(cta, to, data.size(), alignment);
  memset(target, POISON, data.size());
  note_write(cta, target, data.size(), nullptr);
  later([=, &cta] {
    if (!cta.shared) fail("CTA %u exited with a copy to its shared memory in flight", cta.index);
    memcpy(target, data.data(), data.size());
    complete_bytes(cta, barrier, data.size());
  });
}

void multicast(b32 to, b32 alignment, const std::vector<b8>& data, b32 barrier, b32 ranks) {
  if (!ranks || ranks >> kernel.cluster) fail("the mask %#x does not fit a cluster of %u", ranks, kernel.cluster);
  for (Cta* cta : self->cta->cluster->ctas)
    if (ranks >> cta->rank & 1) deliver(*cta, to, alignment, data, barrier);
}

Cta& common_owner(b32 to, b32 barrier) {
  if ((to ^ barrier) >> RANK_SHIFT) fail("a copy's destination and its mbarrier are in different CTAs");
  return owner(Space::shared_cluster, to);
}

void write_back(const Chunks& chunks) {
  for (const Chunk& chunk : *chunks)
    if (chunk.global) memcpy(chunk.global, chunk.data, 16);
  for (Chunk& chunk : *chunks) chunk.global = nullptr;
}
}  // namespace

void cp_async(b32 to, b64 from, b32 bytes, b32 source_bytes) {
  if (source_bytes > bytes) fail("cp.async of %u bytes was told to read %u", bytes, source_bytes);
  Chunk chunk{locate(Space::shared, to, bytes, true), nullptr, bytes, {}};
  if (source_bytes) memcpy(chunk.data, global_bytes(from, source_bytes, bytes), source_bytes);
  memset(chunk.shared, POISON, bytes);
  self->copies.work.push_back(chunk);
}

// The thread's copies so far land, and then count as one arrival.
void cp_async_arrive(b32 barrier) {
  later([chunks = std::exchange(self->copies.work, {}), &cta = *self->cta, barrier] {
    if (!cta.shared) fail("CTA %u exited with a copy to its shared memory in flight", cta.index);
    for (const Chunk& chunk : chunks) memcpy(chunk.shared, chunk.data, chunk.bytes);
    complete_arrival(cta, barrier);
  });
}

void cp_async_commit() { self->copies.commit(); }

void cp_async_wait(b32 groups_left) {
  self->copies.wait(groups_left, [](const Chunk& chunk) { memcpy(chunk.shared, chunk.data, chunk.bytes); });
}

void tma_load(b32 to, b64 map, Registers coordinates, b32 barrier) {
  tma_multicast(to, map, coordinates, barrier, 1 << common_owner(to, barrier).rank);
}

void tma_multicast(b32 to, b64 map_address, Registers coordinates, b32 barrier, b32 ranks) {
  const TensorMap& map = checked_map(map_address, coordinates);
  shared_bytes(*self->cta, to, map.box_bytes(), tile_alignment(map));
  std::vector<b8> data(map.box_bytes());
  walk_box(map, coordinates, to, [&](b32 offset, b64 address, b32 bytes) {
    if (bytes) memcpy(&data[offset], global_bytes(address, bytes, 16), bytes);
  });
  if (map.rounds_to_tf32)
    for (size_t at = 0; at < data.size(); at += 4) (b32&)data[at] = round_to_tf32((b32&)data[at]);
  multicast(to, 128, data, barrier, ranks);
}

void prefetch_map(b64 map) { map_at(map); }
void tma_prefetch(b64 map, Registers coordinates) { checked_map(map, coordinates); }

void tma_store(b64 map_address, Registers coordinates, b32 from) {
  const TensorMap& map = checked_map(map_address, coordinates);
  for (void* coordinate : coordinates)
    if (*(int*)coordinate < 0) fail("a TMA store has the negative coordinate %d", *(int*)coordinate);
  b8* tile = shared_bytes(owner(Space::shared, from), from, map.box_bytes(), tile_alignment(map));
  const Chunks chunks = std::make_shared<std::vector<Chunk>>();
  walk_box(map, coordinates, from, [&](b32 offset, b64 address, b32 bytes) {
    if (!bytes) return;
    if (!is_fenced(tile + offset)) fail("a TMA store reads an ordinary store with no fence.proxy.async between them");
    chunks->push_back({tile + offset, global_bytes(address, 16, 16), 16, {}});  // stores are clipped in whole chunks
    memcpy(chunks->back().data, tile + offset, 16);
  });
  self->stores.work.push_back(chunks);
  later([chunks] { write_back(chunks); });
}

void bulk_commit() { self->stores.commit(); }

void bulk_wait(b32 groups_left, bool only_reads) {
  maybe_yield();
  self->stores.wait(groups_left, [](const Chunks& chunks) {
    for (const Chunk& chunk : *chunks)
      if (memcmp(chunk.shared, chunk.data, 16)) fail("shared memory changed while a TMA store was reading it");
  });
  for (size_t index = 0; !only_reads && index < self->stores.due(groups_left); ++index)
    write_back(self->stores.work[index]);
}

void bulk_load(b32 to, Space space, b64 from, b32 bytes, b32 barrier) {
  if (bytes % 16) fail("a bulk copy of %u bytes is not a multiple of 16", bytes);
  const bool global = space == Space::global;
  const b8* source = global ? global_bytes(from, bytes, 16) : shared_bytes(owner(space, from), from, bytes, 16);
  for (b32 offset = 0; !global && offset < bytes; offset += 16)
    if (!is_fenced(source + offset)) fail("a bulk copy reads an ordinary store with no fence.proxy.async between them");
  deliver(common_owner(to, barrier), to, 16, {source, source + bytes}, barrier);
}

void bulk_multicast(b32 to, b64 from, b32 bytes, b32 barrier, b32 ranks) {
  if (bytes % 16) fail("a bulk copy of %u bytes is not a multiple of 16", bytes);
  const b8* source = global_bytes(from, bytes, 16);
  multicast(to, 16, {source, source + bytes}, barrier, ranks);
}

void st_async(b32 to, int bytes, Registers from, b32 barrier) {
  std::vector<b8> data;
  for (void* source : from) data.insert(data.end(), (b8*)source, (b8*)source + bytes);
  deliver(common_owner(to, barrier), to, data.size(), data, barrier);
}
}  // namespace ptx

// What a translated kernel calls, and the machine implements. Every kernel includes it, so it stays light.
#pragma once
#include <initializer_list>

namespace ptx {
using b8 = unsigned char;
using b16 = unsigned short;
using b32 = unsigned;
using b64 = unsigned long long;
using u16 = b16;
using u32 = b32;
using u64 = b64;
using s16 = short;
using s32 = int;
using s64 = long long;
using Registers = std::initializer_list<void*>;

enum class Space { generic, global, shared, shared_cluster };
enum class Type { bf16, f16, tf32, e4m3, e5m2, s8, u8, f64 };

struct Module {
  int max_threads, min_ctas_per_sm;  // __launch_bounds__
  const char *begin, *end;           // of the library's image, which holds the kernel's constants
};

// scheduler.cpp
struct Index { b32 x, y, z; };
Index thread_index(), block_index(), block_size(), grid_size();
b32 lane();
b64 special_register(const char* name);
void executing(const char* opcode);
void poll();  // lets the others run: the caller may be spinning on memory
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// numbers.cpp
b32 bits(float value);
float real(b32 bits);
float widen(Type type, b32 bits);
b32 narrow(Type type, float value);
b32 narrow_pair(Type type, float high, float low);
b32 multiply_pairs(Type type, b32 a, b32 b), subtract_pairs(Type type, b32 a, b32 b);
b32 fma_pairs(Type type, b32 a, b32 b, b32 c);
b32 lop3(b32 a, b32 b, b32 c, b32 table);
b32 round_to_tf32(b32 bits);
float keeping_nan(float (*choose)(float, float), float a, float b);
b64 join(int bytes, Registers parts);
void split(int bytes, Registers parts, b64 whole);

// memory.cpp
b8* shared_base();
b32 shared_address(const void* pointer);
b8* generic_address(b32 address);
b32 mapa(b32 address, b32 rank);
b8* locate(Space space, b64 address, b32 bytes, bool writes);
template <class T> T* cell(Space space, b64 address) { return (T*)locate(space, address, sizeof(T), true); }
void load(Space space, b64 address, int bytes, Registers to);
void store(Space space, b64 address, int bytes, Registers from);
void move_matrices(bool loads, bool transposed, b32 row_address, Registers registers);
void fence_proxy_async();
void wait_for_earlier_grids();

// barriers.cpp
b64 shuffle(b32 mask, b64 value, b32 source_lane);
b32 ballot(b32 mask, bool vote);
b32 elect(b32 mask);
void named_barrier(b32 id, b32 threads, bool waits);  // 0 threads: all that have not exited
void cluster_arrive(), cluster_wait();
void mbarrier_init(b32 address, b32 count);
void mbarrier_update(Space space, b32 address, b32 arrivals, b32 expected_bytes);
bool mbarrier_try_wait(b32 address, b32 parity);
void setmaxnreg(b32 count, bool increases);

// copies.cpp
void cp_async(b32 to, b64 from, b32 bytes, b32 source_bytes);
void cp_async_arrive(b32 barrier);
void cp_async_commit(), cp_async_wait(b32 groups_left);
void tma_load(b32 to, b64 map, Registers coordinates, b32 barrier);
void tma_multicast(b32 to, b64 map, Registers coordinates, b32 barrier, b32 ranks);
void tma_store(b64 map, Registers coordinates, b32 from);
void tma_prefetch(b64 map, Registers coordinates);
void prefetch_map(b64 map);
void bulk_load(b32 to, Space space, b64 from, b32 bytes, b32 barrier);
void bulk_multicast(b32 to, b64 from, b32 bytes, b32 barrier, b32 ranks);
void bulk_commit(), bulk_wait(b32 groups_left, bool only_reads);
void st_async(b32 to, int bytes, Registers from, b32 barrier);

// tensor_cores.cpp
void wgmma(int n, int k, Type a_type, Type b_type, Registers d, b64 a, b64 b, bool adds, int sign = 1,
           bool a_mn_major = false, bool b_mn_major = false);
void wgmma(int n, int k, Type a_type, Type b_type, Registers d, Registers a, b64 b, bool adds, int sign = 1,
           bool a_mn_major = false, bool b_mn_major = false);
void wgmma_commit(), wgmma_wait(b32 groups_left);
void mma(int m, int k, Type a_type, Type b_type, Registers d, Registers a, Registers b, Registers c);
void mma_bits(Registers d, Registers a, Registers b, Registers c);
}  // namespace ptx

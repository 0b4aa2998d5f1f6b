// What NVRTC gives a kernel without any header.
#pragma once
#include "ptx.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(fact) ((fact) ? (void)0 : ptx::fail("the assumption " #fact " is false"))
#define threadIdx ptx::thread_index()
#define blockIdx ptx::block_index()
#define blockDim ptx::block_size()
#define gridDim ptx::grid_size()

extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];  // from the linker
#define DESCRIBE_MODULE(...)                          \
  constexpr int launch_bounds_[2] = {__VA_ARGS__};    \
  extern "C" const ptx::Module emulated_module = {launch_bounds_[0], launch_bounds_[1], __ehdr_start, _end};

using size_t = decltype(sizeof(0));
#define VECTORS(name, T)                                                          \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                              \
  struct alignas(4 * sizeof(T) < 16 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                      \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(int, int) VECTORS(uint, unsigned) VECTORS(float, float) VECTORS(double, double)
#undef VECTORS

// Threads
inline void __syncthreads() { ptx::executing("__syncthreads"), ptx::named_barrier(0, 0, true); }
inline void __syncwarp(unsigned mask = ~0u) { ptx::elect(mask); }
inline unsigned __ballot_sync(unsigned mask, bool vote) { return ptx::ballot(mask, vote); }
inline bool __any_sync(unsigned mask, bool vote) { return ptx::ballot(mask, vote); }
inline bool __all_sync(unsigned mask, bool vote) { return !ptx::ballot(mask, !vote); }
template <class T> T __shfl_sync(unsigned mask, T value, int lane) {
  ptx::b64 word = 0;
  (T&)word = value;
  word = ptx::shuffle(mask, word, lane & 31);
  return (T&)word;
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, ptx::lane() ^ flip);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned by) {
  return __shfl_sync(mask, value, ptx::lane() - (ptx::lane() >= by ? by : 0));
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned by) {
  return __shfl_sync(mask, value, ptx::lane() + (ptx::lane() + by < 32 ? by : 0));
}
#define REDUCTION(name, combined)                                       \
  template <class T> T __reduce_##name##_sync(unsigned mask, T value) { \
    for (int flip = 1; flip < 32; flip *= 2) {                          \
      const T other = __shfl_xor_sync(mask, value, flip);               \
      value = combined;                                                 \
    }                                                                   \
    return value;                                                       \
  }
REDUCTION(min, other < value ? other : value) REDUCTION(max, other > value ? other : value) REDUCTION(add, value + other)
#undef REDUCTION
inline unsigned __match_any_sync(unsigned mask, int value) {
  unsigned peers = mask;
  for (int bit = 0; bit < 32; ++bit) peers &= ptx::ballot(mask, value >> bit & 1) ^ (value >> bit & 1 ? 0 : ~0u);
  return peers;
}
inline void __nanosleep(unsigned) { ptx::poll(); }
[[noreturn]] inline void __trap() { ptx::fail("the kernel trapped"); }

// Memory
inline size_t __cvta_generic_to_shared(const void* pointer) { return ptx::shared_address(pointer); }
inline void* __cvta_shared_to_generic(size_t address) { return ptx::generic_address(address); }
inline void __threadfence() {}
inline void __threadfence_block() {}
template <class T> T __ldg(const T* from) { return *from; }
template <class T> T __ldcg(const T* from) { return *from; }
template <class T> void __stcg(T* to, T value) { *to = value; }
template <class T, class U> T atomicExch(T* cell, U value) {
  ptx::poll();
  const T old = *cell;
  return *cell = value, old;
}
template <class T, class U> T atomicAdd(T* cell, U value) {
  ptx::poll();
  const T old = *cell;
  return *cell = old + value, old;
}

// Integers
template <class A, class B> constexpr auto min(A a, B b) -> decltype(a + b) { return b < a || a != a ? b : a; }
template <class A, class B> constexpr auto max(A a, B b) -> decltype(a + b) { return b > a || a != a ? b : a; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return ptx::b64(a) * b >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (ptx::b64(high) << 32 | low) >> (by & 31);
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= ((ptx::b64(high) << 32 | low) >> 8 * (picks >> 4 * i & 7) & 0xFF) << 8 * i;
  return word;
}

// Floating point
#define UNARY(name)                    \
  extern "C" float name##f(float);     \
  extern "C" double name(double);      \
  inline float name(float x) { return name##f(x); }
#define BINARY(name)                        \
  extern "C" float name##f(float, float);   \
  extern "C" double name(double, double);   \
  inline float name(float x, float y) { return name##f(x, y); }
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log1p) UNARY(sqrt) UNARY(tanh) UNARY(erf) UNARY(erfc)
UNARY(sin) UNARY(cos) UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(trunc)
BINARY(fmin) BINARY(fmax) BINARY(pow) BINARY(copysign)
#undef UNARY
#undef BINARY
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline float sinpif(float x) { return sin(x * 3.141592653589793); }
inline float cospif(float x) { return cos(x * 3.141592653589793); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> bool isnan(T x) { return x != x; }
#define __expf expf
#define __logf logf
#define __fmaf_rn fmaf
#define __fma_rn fma
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dsub_rn(double a, double b) { return a - b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __uint_as_float(unsigned x) { return ptx::real(x); }
inline float __int_as_float(int x) { return ptx::real(x); }
inline unsigned __float_as_uint(float x) { return ptx::bits(x); }
inline int __float_as_int(float x) { return ptx::bits(x); }
inline long long __double_as_longlong(double x) { return (long long&)x; }
inline double __longlong_as_double(long long x) { return (double&)x; }

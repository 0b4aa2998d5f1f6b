// Names that all device code uses. NVRTC has no standard headers.
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#ifdef __CUDACC_RTC__
#pragma nv_diag_suppress 177  // few kernels use every generated constant
#define OFFSET_OF(Struct, member) __INTADDR__(&((Struct*)0)->member)
#else
#define OFFSET_OF(Struct, member) __builtin_offsetof(Struct, member)
#endif

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;

DEVICE int ceil_div(int a, int b) { return (u32(a) + u32(b) - 1) / u32(b); }

// Programmatic dependent launch: a kernel may start while the one before it still runs, and waits here before it touches memory.
DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

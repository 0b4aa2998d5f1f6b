// Element types, and conversions between them and the types in which kernels compute.
struct bf16 { u16 bits; };
struct fp16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
using fp32 = float;
using fp64 = double;
using int8 = signed char;
using int32 = int;

template <class T> DEVICE T widen(T x) { return x; }
DEVICE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(fp16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
DEVICE float widen(e5m2 x) { return widen(fp16{u16(x.bits << 8)}); }
DEVICE float widen(e4m3 x) {  // by way of fp16, since sm_80 has no conversion
  const u32 sign = x.bits & 0x80, magnitude = x.bits & 0x7F;
  return widen(fp16{u16(sign << 8 | (magnitude == 0x7F ? 0x7E00 : magnitude << 7))}) * 256.0f;
}

// Two 16-bit elements in one word, the first in the low half.
template <class T> DEVICE u32 pack(float low, float high) {
  u32 word;
  if constexpr (same_type<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// Rounds to the nearest. FP8 saturates, and needs sm_89.
template <class T, class From> DEVICE T narrow(From x) {
  if constexpr (same_type<T, bf16> || same_type<T, fp16>) {
    return T{u16(pack<T>(float(x), 0.0f))};
  } else if constexpr (same_type<T, e4m3> || same_type<T, e5m2>) {
    u16 pair;
    if constexpr (same_type<T, e4m3>) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(float(x)));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(float(x)));
    return T{u8(pair)};
  } else {
    return T(x);
  }
}

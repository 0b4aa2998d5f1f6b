// Conversions between float and the narrow types.
#include <cmath>

#include "machine.h"

namespace ptx {
namespace {
struct Format {
  int exponent_bits, mantissa_bits;
  b32 largest, nan;  // codes, without the sign

  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  b32 sign() const { return 1u << (exponent_bits + mantissa_bits); }
};

Format format_of(Type type) {
  switch (type) {
    case Type::bf16: return {8, 7, 0x7F7F, 0x7FFF};
    case Type::f16: return {5, 10, 0x7BFF, 0x7FFF};
    case Type::e4m3: return {4, 3, 0x7E, 0x7F};
    default: return {5, 2, 0x7B, 0x7F};
  }
}

float power_of_two(int exponent) { return real(b32(exponent + 127) << 23); }
}  // namespace

int bytes_of(Type type) {
  return type == Type::f64 ? 8 : type == Type::tf32 ? 4 : type == Type::bf16 || type == Type::f16 ? 2 : 1;
}

b32 bits(float value) { return __builtin_bit_cast(b32, value); }
float real(b32 bits) { return __builtin_bit_cast(float, bits); }

float widen(Type type, b32 code) {
  if (type == Type::bf16) return real(code << 16);
  if (type == Type::tf32) return real(code & ~0x1FFFu);  // tensor cores drop these bits without rounding
  if (type == Type::s8) return (signed char)code;
  if (type == Type::u8) return b8(code);
  const Format format = format_of(type);
  const b32 magnitude = code & (format.sign() - 1), exponent = std::max(magnitude >> format.mantissa_bits, 1u) - 1;
  float value = (magnitude - (exponent << format.mantissa_bits)) *
                power_of_two(exponent + format.least_exponent() - format.mantissa_bits);
  if (magnitude > format.largest) value = magnitude == format.largest + 1 && type != Type::e4m3 ? INFINITY : NAN;
  return code & format.sign() ? -value : value;
}

// To the nearest, ties to even. The 8-bit types saturate.
b32 narrow(Type type, float value) {
  const Format format = format_of(type);
  if (std::isnan(value)) return format.nan;
  const int exponent = std::max(int(bits(value) >> 23 & 0xFF) - 127, format.least_exponent());
  const double steps = std::rint(std::ldexp(double(std::fabs(value)), format.mantissa_bits - exponent));
  const double code = ((exponent - format.least_exponent()) << format.mantissa_bits) + steps;
  return b32(std::fmin(code, format.largest + (bytes_of(type) == 2))) | (std::signbit(value) ? format.sign() : 0);
}

b32 narrow_pair(Type type, float high, float low) { return narrow(type, high) << 8 * bytes_of(type) | narrow(type, low); }

// A float has over twice their bits, so rounding to it first changes nothing.
b32 multiply_pairs(Type type, b32 a, b32 b) {
  return narrow_pair(type, widen(type, a >> 16) * widen(type, b >> 16), widen(type, b16(a)) * widen(type, b16(b)));
}

// Exact while the sum fits a float, as that of two multiples of one scale does.
b32 fma_pairs(Type type, b32 a, b32 b, b32 c) {
  const auto half = [&](int shift) { return std::fma(widen(type, b16(a >> shift)), widen(type, b16(b >> shift)), widen(type, b16(c >> shift))); };
  return narrow_pair(type, half(16), half(0));
}

b32 subtract_pairs(Type type, b32 a, b32 b) {
  return narrow_pair(type, widen(type, a >> 16) - widen(type, b >> 16), widen(type, b16(a)) - widen(type, b16(b)));
}

b32 lop3(b32 a, b32 b, b32 c, b32 table) {
  b32 result = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

b32 round_to_tf32(b32 code) { return std::isnan(real(code)) ? 0x7FFFE000 : (code + 0x1000) & ~0x1FFFu; }
float keeping_nan(float (*choose)(float, float), float a, float b) { return std::isunordered(a, b) ? NAN : choose(a, b); }

b64 join(int bytes, Registers parts) {
  b64 whole = 0;
  for (size_t i = 0; i < parts.size(); ++i) memcpy((b8*)&whole + i * bytes, parts.begin()[i], bytes);
  return whole;
}

void split(int bytes, Registers parts, b64 whole) {
  for (size_t i = 0; i < parts.size(); ++i) memcpy(parts.begin()[i], (b8*)&whole + i * bytes, bytes);
}
}  // namespace ptx

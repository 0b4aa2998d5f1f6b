// The operations of a traced epilogue that are the same at every precision. NaN propagates as in torch.
// One of `math_quick.cuh`, `math_fp32.cuh` and `math_fp64.cuh` follows, with the rest.
// In fp32 none calls a subroutine or uses the stack, since ptxas may then serialise wgmma. That rules out IEEE division
// and square roots, and the library's sinf and cosf.
namespace op {

DEVICE Real add(Real x, Real y) { return x + y; }
DEVICE Real sub(Real x, Real y) { return x - y; }
DEVICE Real mul(Real x, Real y) { return x * y; }
DEVICE Real neg(Real x) { return -x; }
DEVICE Real lt(Real x, Real y) { return x < y; }
DEVICE Real le(Real x, Real y) { return x <= y; }
DEVICE Real eq(Real x, Real y) { return x == y; }
DEVICE Real ne(Real x, Real y) { return x != y; }
DEVICE Real where(Real condition, Real x, Real y) { return condition != 0 ? x : y; }

#define FROM_LIBRARY(name, function)                    \
  DEVICE float name(float x) { return ::function##f(x); } \
  DEVICE double name(double x) { return ::function(x); }
FROM_LIBRARY(abs, fabs)
FROM_LIBRARY(floor, floor)
FROM_LIBRARY(ceil, ceil)
FROM_LIBRARY(round, rint)
FROM_LIBRARY(rsqrt, rsqrt)
FROM_LIBRARY(exp, exp)
FROM_LIBRARY(expm1, expm1)
FROM_LIBRARY(log, log)
FROM_LIBRARY(log1p, log1p)
FROM_LIBRARY(tanh, tanh)
FROM_LIBRARY(erf, erf)
#undef FROM_LIBRARY

constexpr double LOG2_E = 1.4426950408889634, PI = 3.141592653589793, SQRT_HALF = 0.7071067811865476;
constexpr double GELU_LINEAR = 0.7978845608028654, GELU_CUBIC = 0.044715;  // the first is sqrt(2 / pi)

DEVICE float minimum(float x, float y) {
  float z;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(z) : "f"(x), "f"(y));
  return z;
}
DEVICE float maximum(float x, float y) {
  float z;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(z) : "f"(x), "f"(y));
  return z;
}
DEVICE double minimum(double x, double y) { return x < y || x != x ? x : y; }
DEVICE double maximum(double x, double y) { return x > y || x != x ? x : y; }
DEVICE float pow(float x, float y) { return ::powf(x, y); }
DEVICE double pow(double x, double y) { return ::pow(x, y); }
DEVICE Real relu(Real x) { return maximum(x, Real(0)); }
DEVICE Real softplus(Real x) { return relu(x) + log1p(exp(-abs(x))); }

// Each is within 2 units in the last place.
DEVICE float quick_div(float x, float y) {
  float z;
  asm("div.full.f32 %0, %1, %2;" : "=f"(z) : "f"(x), "f"(y));
  return z;
}
DEVICE float quick_sqrt(float x) {
  float y;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace op

// The operations of a traced epilogue. NaN propagates as in torch.
// In fp32 none may call a subroutine or use the stack, since ptxas then serialises wgmma. That rules out IEEE division
// and square roots, and the library's sinf and cosf. fp64 never meets wgmma, and takes the library's exact functions.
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

// fp32. Each instruction below is within 2 units in the last place.
DEVICE float div(float x, float y) {
  float z;
  asm("div.full.f32 %0, %1, %2;" : "=f"(z) : "f"(x), "f"(y));
  return z;
}
DEVICE float sqrt(float x) {
  float y;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE float quick_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE float quick_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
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
DEVICE float pow(float x, float y) { return ::powf(x, y); }

// x / pi, less the nearest even number. Reducing in fp64 keeps fp32's absolute accuracy up to |x| = 2^28.
DEVICE float half_turns(float x) {
  const double turns = x * (0.5 / PI);
  return float(2 * (turns - ::rint(turns)));
}
DEVICE float sin(float x) { return ::sinpif(half_turns(x)); }
DEVICE float cos(float x) { return ::cospif(half_turns(x)); }

DEVICE float sigmoid(float x) { return quick_reciprocal(1.0f + quick_exp2(x * float(-LOG2_E))); }

// gelu(x) = max(x, 0) - |x| Phi(-|x|). The polynomial is a weighted minimax fit of log2 Phi(-t), which leaves Phi within
// 4e-7 for one special-function instruction. At t = 15.5 the power of two is flushed to zero.
DEVICE float gelu(float x) {
  const float t = ::fminf(abs(x), 15.5f);
  float exponent = -0.0005096178f;
  exponent = ::fmaf(exponent, t, 0.007328935f);
  exponent = ::fmaf(exponent, t, -0.052413017f);
  exponent = ::fmaf(exponent, t, -0.45938207f);
  exponent = ::fmaf(exponent, t, -1.1510557f);
  exponent = ::fmaf(exponent, t, -1.0f);
  return ::fmaf(-t, quick_exp2(exponent), maximum(x, 0.0f));
}

// fp64.
DEVICE double div(double x, double y) { return x / y; }
DEVICE double sqrt(double x) { return ::sqrt(x); }
DEVICE double minimum(double x, double y) { return x < y || x != x ? x : y; }
DEVICE double maximum(double x, double y) { return x > y || x != x ? x : y; }
DEVICE double pow(double x, double y) { return ::pow(x, y); }
DEVICE double sin(double x) { return ::sin(x); }
DEVICE double cos(double x) { return ::cos(x); }
DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }
DEVICE double gelu(double x) { return 0.5 * x * ::erfc(x * -SQRT_HALF); }

// In terms of those above.
DEVICE Real relu(Real x) { return maximum(x, Real(0)); }
DEVICE Real silu(Real x) { return x * sigmoid(x); }
DEVICE Real softplus(Real x) { return relu(x) + log1p(exp(-abs(x))); }
DEVICE Real gelu_tanh(Real x) {  // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u
  constexpr double LINEAR = 1.5957691216057308, CUBIC = LINEAR * 0.044715;  // the first is 2 sqrt(2 / pi)
  return x * sigmoid(x * (Real(LINEAR) + Real(CUBIC) * (x * x)));
}

}  // namespace op

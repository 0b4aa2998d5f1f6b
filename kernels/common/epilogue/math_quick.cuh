// For results of 16 and 8 bits, whose rounding hides an error of a few units in fp32's last place.
namespace op {

DEVICE float div(float x, float y) { return quick_div(x, y); }
DEVICE float sqrt(float x) { return quick_sqrt(x); }
DEVICE float quick_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE float exp2(float x) { return quick_exp2(x); }
DEVICE float quick_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// x / pi, less the nearest even number. Reducing in fp64 keeps fp32's absolute accuracy up to |x| = 2^28.
DEVICE float half_turns(float x) {
  const double turns = x * (0.5 / PI);
  return float(2 * (turns - ::rint(turns)));
}
DEVICE float sin(float x) { return ::sinpif(half_turns(x)); }
DEVICE float cos(float x) { return ::cospif(half_turns(x)); }

DEVICE float sigmoid(float x) { return quick_reciprocal(1.0f + quick_exp2(x * float(-LOG2_E))); }
DEVICE float silu(float x) { return x * sigmoid(x); }

// The polynomial is a weighted minimax fit of log2 Phi(-t), which leaves Phi within 4e-7 for one special-function
// instruction. At t = 15.5 the power of two is flushed to zero.
DEVICE float normal_tail(float t) {
  float exponent = -0.0005096178f;
  exponent = ::fmaf(exponent, t, 0.007328935f);
  exponent = ::fmaf(exponent, t, -0.052413017f);
  exponent = ::fmaf(exponent, t, -0.45938207f);
  exponent = ::fmaf(exponent, t, -1.1510557f);
  exponent = ::fmaf(exponent, t, -1.0f);
  return quick_exp2(exponent);
}

DEVICE float ndtr(float x) {
  const float tail = normal_tail(minimum(abs(x), 15.5f));
  return x > 0 ? 1.0f - tail : tail;
}

// gelu(x) = max(x, 0) - |x| Phi(-|x|).
DEVICE float gelu(float x) {
  const float t = ::fminf(abs(x), 15.5f);
  return ::fmaf(-t, normal_tail(t), maximum(x, 0.0f));
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
DEVICE float gelu_tanh(float x) {
  return x * sigmoid(x * (float(2 * GELU_LINEAR) + float(2 * GELU_LINEAR * GELU_CUBIC) * (x * x)));
}

}  // namespace op

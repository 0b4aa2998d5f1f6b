// For fp32 results, which are as accurate as torch's.
namespace op {

// A step of Newton's method. At zeros and infinities the guess is right already, and the step would spoil it.
DEVICE float refined(float guess, float step) {
  const float sum = guess + step;
  return step != 0 && sum == sum ? sum : guess;
}

// The residual of a tiny number would underflow.
DEVICE bool is_tiny(float x) { return abs(x) < 0x1p-64f; }

DEVICE float div(float x, float y) {
  const float scale = is_tiny(x) && abs(y) < 0x1p63f ? 0x1p64f : 1.0f, guess = quick_div(x, y);
  return refined(guess, quick_div(::fmaf(-guess, y * scale, x * scale), y * scale));
}

DEVICE float sqrt(float x) {
  const float scaled = is_tiny(x) ? x * 0x1p64f : x, guess = quick_sqrt(scaled);
  return refined(guess, quick_div(::fmaf(-guess, guess, scaled), 2 * guess)) * (is_tiny(x) ? 0x1p-32f : 1.0f);
}

// x / 2 pi, less the nearest integer, for any x. The constant comes 28 bits at a time, so that each product is exact.
DEVICE double turns(float x) {
  double sum = 0;
  const auto add = [&](double bits) {
    sum = ::fma(double(x), bits, sum);
    sum -= ::rint(sum);
  };
  add(0x28be60dp-28), add(0xb939105p-56), add(0x4a7f09dp-84), add(0x5f47d4dp-112);
  add(0x377036dp-140), add(0x8a5664fp-168), add(0x10e4107p-196);
  return sum;
}

// Taylor's series, which is within 1e-9 up to a quarter of a turn.
DEVICE float sin_of_turns(double turns) {
  const double angle = 2 * PI * turns;
  double series = 1;
  UNROLL for (int n = 12; n > 0; n -= 2) series = ::fma(angle * angle * series, -1.0 / (n * (n + 1)), 1.0);
  return angle * series;
}

DEVICE float sin(float x) {
  const double t = turns(x);
  return x == 0 ? x : sin_of_turns(abs(t) > 0.25 ? ::copysign(0.5, t) - t : t);
}
DEVICE float cos(float x) { return sin_of_turns(0.25 - abs(turns(x))); }

// The formulas of torch's CUDA kernels.
DEVICE float sigmoid(float x) { return div(1.0f, 1 + exp(-x)); }
DEVICE float silu(float x) { return div(x, 1 + exp(-x)); }
DEVICE float exp2(float x) { return ::exp2f(x); }
DEVICE float ndtr(float x) { return 0.5f * ::erfcf(x * float(-SQRT_HALF)); }
DEVICE float gelu(float x) { return x * 0.5f * (1 + erf(x * float(SQRT_HALF))); }

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
DEVICE float gelu_tanh(float x) {
  return div(x, 1 + exp(-x * (float(2 * GELU_LINEAR) + float(2 * GELU_LINEAR * GELU_CUBIC) * (x * x))));
}

}  // namespace op

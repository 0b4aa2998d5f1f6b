// For fp64 operands, and for results that fp32 cannot hold.
namespace op {

DEVICE double div(double x, double y) { return x / y; }
DEVICE double sqrt(double x) { return ::sqrt(x); }
DEVICE double sin(double x) { return ::sin(x); }
DEVICE double cos(double x) { return ::cos(x); }
DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }
DEVICE double exp2(double x) { return ::exp2(x); }
DEVICE double ndtr(double x) { return 0.5 * ::erfc(x * -SQRT_HALF); }
DEVICE double gelu(double x) { return 0.5 * x * ::erfc(x * -SQRT_HALF); }
DEVICE double silu(double x) { return x * sigmoid(x); }
DEVICE double gelu_tanh(double x) { return x * sigmoid(x * (2 * GELU_LINEAR + 2 * GELU_LINEAR * GELU_CUBIC * (x * x))); }

// C++ leaves the conversion of any other number undefined. NaN becomes the least, as in the hardware's conversion.
DEVICE double within_int32(double x) { return x >= 0x1p31 ? 0x1p31 - 1 : x >= -0x1p31 ? x : -0x1p31; }

}  // namespace op

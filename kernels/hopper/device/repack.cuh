// Copies operands that TMA cannot read, or wgmma cannot take, into the workspace with aligned, contiguous rows.
constexpr int VECTOR = 16 / sizeof(Element);

struct alignas(16) Vector { Element elements[VECTOR]; };

struct Copy {
  Matrix<const Element> source;  // its columns become the contiguous axis
  Matrix<Vector> target;
  int cols, vectors;
  Divisor rows, row_vectors;
};

struct Params { Copy copies[COPIES]; };

DEVICE void copy_vector(const Copy& copy, int index) {
  const bool transposes = copy.source.row_stride == 1;  // neighbouring threads read neighbouring addresses
  const Divisor fast = transposes ? copy.rows : copy.row_vectors, slow = transposes ? copy.row_vectors : copy.rows;
  const int inner = fast.remainder(index), outer = slow.remainder(fast.quotient(index));
  const int batch = slow.quotient(fast.quotient(index)), row = transposes ? inner : outer, col = transposes ? outer : inner;
  const Element* source = &copy.source.at(batch, row, col * VECTOR);
  Vector vector = {};
  UNROLL for (int i = 0; i < VECTOR; ++i)
    if (col * VECTOR + i < copy.cols) vector.elements[i] = source[i * copy.source.col_stride];
  copy.target.at(batch, row, col) = vector;
}

extern "C" __global__ void __launch_bounds__(THREADS) tilewright_repack(const __grid_constant__ Params params) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  UNROLL for (int i = 0; i < COPIES; ++i)
    for (u32 index = blockIdx.x * THREADS + threadIdx.x; index < params.copies[i].vectors; index += gridDim.x * THREADS)
      copy_vector(params.copies[i], index);
}

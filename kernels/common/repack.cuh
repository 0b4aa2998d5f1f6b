// Copies operands that TMA cannot read, or the MMA cannot take, into the workspace with aligned, contiguous rows.
DEVICE void copy_vector(const Params& params, int copy, int index) {
  const Matrix<const Element>& matrix = params.sources[copy];
  const bool transposes = matrix.row_stride == 1;  // neighbouring threads read neighbouring addresses
  const FastDivmod &rows = params.rows[copy], &row_vectors = params.row_vectors[copy];
  const FastDivmod fast = transposes ? rows : row_vectors, slow = transposes ? row_vectors : rows;
  const int inner = fast.remainder(index), outer = slow.remainder(fast.quotient(index));
  const int batch = slow.quotient(fast.quotient(index)), row = transposes ? inner : outer, col = transposes ? outer : inner;
  const Element* source = &matrix.at(batch, row, col * VECTOR);
  Vector vector = {};
  UNROLL for (int i = 0; i < VECTOR; ++i)
    if (col * VECTOR + i < params.cols[copy]) vector.elements[i] = source[i * matrix.col_stride];
  params.targets[copy].at(batch, row, col) = vector;
}

extern "C" __global__ void __launch_bounds__(THREADS) tilewright_repack(const __grid_constant__ Params params) {
  pdl_wait();
  pdl_launch_dependents();
  UNROLL for (int copy = 0; copy < COPIES; ++copy)
    for (u32 index = blockIdx.x * THREADS + threadIdx.x; index < params.vectors[copy]; index += gridDim.x * THREADS)
      copy_vector(params, copy, index);
}

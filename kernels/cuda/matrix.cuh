// A batch of matrices in global memory, with any strides. Offsets have 64 bits: tensors pass 2^31 elements.
template <class T> struct Matrix {
  T* data;
  i64 batch_stride, row_stride, col_stride;

  DEVICE T& at(int batch, int row, int col) const {
    return data[batch * batch_stride + row * row_stride + col * col_stride];
  }
};

"""A tensor without its data."""

from itertools import accumulate
from operator import mul
from typing import NamedTuple, Self

from tilewright.kernels.dtypes import DType


class View(NamedTuple):
    """Its methods are torch's, so that the same code reads views and tensors."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int = 0  # only its alignment matters

    @classmethod
    def dense(cls, dtype: DType, *shape: int) -> Self:
        return cls(dtype, shape, dense_strides(shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def mT(self) -> Self:
        shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        shape = list(self.shape)
        shape[dim] = length
        return self._replace(
            shape=tuple(shape), address=self.address + self.dtype.size_bytes(start * self.strides[dim])
        )

    def unsqueeze(self, dim: int) -> Self:
        place = dim % (len(self.shape) + 1)
        shape, strides = ((*axes[:place], 1, *axes[place:]) for axes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def reshape(self, *shape: int) -> Self:
        return self.dense(self.dtype, *shape)

    def broadcast_strides(self, rank: int) -> tuple[int, ...]:
        """With 0 for each axis that this view lacks or has once."""
        own = (stride if extent != 1 else 0 for extent, stride in zip(self.shape, self.strides, strict=True))
        return (0,) * (rank - len(self.shape)) + tuple(own)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(accumulate((max(extent, 1) for extent in shape[:0:-1]), mul, initial=1))[::-1][: len(shape)]

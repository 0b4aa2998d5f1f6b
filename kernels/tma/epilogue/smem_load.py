"""Loads a matrix, such as a residual, into the output buffers of `SmemStore` while the tile is multiplied."""

from tilewright.kernels.epilogue.program import Input, InputKind
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.epilogue.load import InputLoad


class SmemLoad(InputLoad):
    @staticmethod
    def takes(given: Input, signature: Signature) -> bool:
        """ldmatrix moves 16-bit elements, and each buffer must hold one subtile of the only output."""
        is_like_out = given.kind is InputKind.MATRIX and given.dtype.bits == signature.out_dtype.bits == 16
        program = signature.epilogue
        return is_like_out and signature.out_aligned and program.outputs == 1 and not program.is_heavy

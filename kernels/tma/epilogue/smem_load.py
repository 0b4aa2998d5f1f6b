"""Loads a matrix, such as a residual, into the output buffers of `SmemStore` while the tile is multiplied."""

from tilewright.kernels.common.epilogue.precision import stored_dtypes
from tilewright.kernels.epilogue.program import InputKind
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.epilogue.load import InputLoad


class SmemLoad(InputLoad):
    @staticmethod
    def takes(name: str, signature: Signature) -> bool:
        """ldmatrix moves 16-bit elements, and a buffer holds just the elements that the first output will replace."""
        program, dtypes = signature.epilogue, stored_dtypes(signature)
        given = program.tensors[name]
        is_like_out = given.kind is InputKind.MATRIX and bool(dtypes) and given.dtype.bits == dtypes[0].bits == 16
        stays_in_place = name not in program.periods and name not in program.needed_by_partners
        return is_like_out and stays_in_place and signature.out_aligned and (program.outputs == 1 or program.is_heavy)

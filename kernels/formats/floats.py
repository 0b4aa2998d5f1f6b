"""The decoder of FP8, MXFP4 and NVFP4."""

from tilewright.kernels.cuda import constants
from tilewright.kernels.dtypes import DType
from tilewright.kernels.formats.decoder import BLOCK_PAIRS, Decoder, format_of
from tilewright.kernels.formats.ranges import EXPONENT_BIASES, folds_exponent
from tilewright.kernels.signature import Signature
from tilewright.kernels.weight_format import Encoding

_SCALE_INSTRUCTIONS = {Encoding.FP8: 1, Encoding.MXFP4: 2, Encoding.NVFP4: 4}  # for a group's two rows


class FloatDecoder(Decoder):
    @classmethod
    def instructions(cls, signature: Signature) -> float:
        format, dtype = format_of(signature), signature.dtype
        placing = 2.5 if format.bits == 8 else 2 if dtype is DType.BF16 else 2.75
        multiplications = 1 + (format.group_size > 0 and not folds_exponent(format, dtype))
        return placing + multiplications + format.block_groups * _SCALE_INSTRUCTIONS[format.encoding] / BLOCK_PAIRS

    def definitions(self) -> str:
        format, dtype = format_of(self.tile.signature), self.tile.signature.dtype
        return super().definitions() + constants(
            E8M0_SCALES=format.encoding is Encoding.MXFP4,
            E4M3_EXPONENT=EXPONENT_BIASES[dtype] - EXPONENT_BIASES[DType.E4M3],
        )

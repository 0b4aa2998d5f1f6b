"""What the main loops share: wgmma with both operands in shared memory."""

from functools import cache

from tilewright.kernels.cuda import index_function, struct
from tilewright.kernels.dtypes import DType
from tilewright.kernels.hopper.source import wgmma_source
from tilewright.kernels.problem import Major, Precision, Problem
from tilewright.kernels.signature import Signature
from tilewright.kernels.tma.config import TmaConfig
from tilewright.kernels.tma.part import MainLoop, Rules
from tilewright.layouts.shared import MIN_SPAN_BYTES, SharedTile

DEPTHS_BYTES = (128, 256)  # of a stage, along K


class WgmmaMainLoop(MainLoop):
    @classmethod
    def depths(cls, signature: Signature) -> list[int]:
        return [depth_bytes * 8 // signature.dtype.bits for depth_bytes in DEPTHS_BYTES]

    @classmethod
    def loaded_majors(cls, signature: Signature) -> tuple[Major, Major]:
        """wgmma transposes 16-bit operands only."""
        return (signature.a_major, signature.b_major) if signature.dtype.bits == 16 else (Major.K, Major.K)

    @classmethod
    def problem_rules(cls, problem: Problem, signature: Signature) -> Rules:
        a, b = problem.dtype, problem.b_dtype
        pairs = a is b or (a.is_fp8 and b.is_fp8)
        yield pairs and a not in (DType.FP64, DType.INT32), f"wgmma does not multiply {a} by {b}"
        yield a is not DType.FP32 or problem.precision is Precision.TF32, "wgmma multiplies fp32 only as tf32"

    @classmethod
    def config_rules(cls, c: TmaConfig, signature: Signature) -> Rules:
        yield signature.dtype.size_bytes(c.tile_k) in DEPTHS_BYTES, "a stage must be 128 or 256 bytes deep"

    def fit_rules(self) -> Rules:
        narrowest = min(self.tile.a.span_bytes, self.tile.b.span_bytes)
        yield narrowest >= MIN_SPAN_BYTES, "an instruction's side is too narrow for a transposed operand"

    def definitions(self) -> str:
        tile = self.tile
        instruction = wgmma_source(tile.tiling.atom, tile.signature, tile.config.swap)
        return _smem_struct("SmemA", tile.a) + _smem_struct("SmemB", tile.b) + instruction


@cache
def _smem_struct(name: str, smem: SharedTile) -> str:
    descriptor = f"static constexpr u64 DESCRIPTOR = {smem.descriptor:#x}ull;\n"
    return struct(name, descriptor + index_function("offset", row=smem.layout[0], k=smem.layout[1]))

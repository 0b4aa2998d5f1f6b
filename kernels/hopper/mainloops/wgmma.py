"""What the main loops share: wgmma's fences, and the descriptors of its operands in shared memory."""

from functools import cache

from tilewright.kernels.cuda import index_function, struct
from tilewright.kernels.tma.part import MainLoop, Rules
from tilewright.layouts.shared import MIN_SPAN_BYTES, SharedTile


class WgmmaMainLoop(MainLoop):
    @property
    def smem_operands(self) -> dict[str, SharedTile]:
        """By their names in device code."""
        raise NotImplementedError

    def instruction(self) -> str:
        """The device function `wgmma`."""
        raise NotImplementedError

    def fit_rules(self) -> Rules:
        narrowest = min(smem.span_bytes for smem in self.smem_operands.values())
        yield narrowest >= MIN_SPAN_BYTES, "an instruction's side is too narrow for a transposed operand"

    def definitions(self) -> str:
        return "".join([_smem_struct(name, smem) for name, smem in self.smem_operands.items()]) + self.instruction()


@cache
def _smem_struct(name: str, smem: SharedTile) -> str:
    descriptor = f"static constexpr u64 DESCRIPTOR = {smem.descriptor:#x}ull;\n"
    return struct(name, descriptor + index_function("offset", row=smem.layout[0], k=smem.layout[1]))

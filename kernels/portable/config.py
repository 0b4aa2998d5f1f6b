"""The knobs of a portable kernel."""

from dataclasses import dataclass

from tilewright.kernels.config import Config, FamilyName


@dataclass(frozen=True)
class PortableConfig(Config):
    family = FamilyName.PORTABLE

    tile_m: int = 64
    tile_n: int = 64  # of the output: a gated kernel multiplies twice as many columns
    tile_k: int = 32
    warps_m: int = 2
    warps_n: int = 2
    stages: int = 3

    @property
    def splits_k(self) -> bool:
        return False

    def __str__(self) -> str:
        tile = f"{self.tile_m}x{self.tile_n}x{self.tile_k}"
        return f"portable {tile} warps={self.warps_m}x{self.warps_n} stages={self.stages}"


CONFIG_TYPE = PortableConfig

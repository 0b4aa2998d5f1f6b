"""The Hopper family's config."""

from tilewright.kernels.config import FamilyName
from tilewright.kernels.tma.config import TmaConfig


class HopperConfig(TmaConfig):
    family = FamilyName.HOPPER


CONFIG_TYPE = HopperConfig

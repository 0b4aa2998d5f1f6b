"""The portable family."""

from typing import Any

from tilewright.kernels.config import FamilyName
from tilewright.kernels.errors import UnsupportedError
from tilewright.kernels.family import Family
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.portable.config import PortableConfig
from tilewright.kernels.problem import Problem

_NO_KERNELS = "it has no kernels yet"


class Portable(Family[PortableConfig]):
    name = FamilyName.PORTABLE
    config_type = PortableConfig

    def why_unsupported(self, problem: Problem, gpu: Gpu) -> str | None:
        return _NO_KERNELS

    def _refuse(self, *_: Any) -> Any:
        raise UnsupportedError(f"The portable family takes no problem: {_NO_KERNELS}.")

    why_illegal = configs = shortlist = predict_us = kernels = plan = _refuse


FAMILY = Portable()

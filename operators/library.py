"""The namespace `torch.ops.tilewright`."""

from typing import Any

import torch

from tilewright.operators.torch_internals import announce_to_inductor

library = torch.library.Library("tilewright", "DEF")


def define(schema: str, tag: torch.Tag = torch.Tag.pt2_compliant_tag) -> Any:
    operator = getattr(torch.ops.tilewright, library.define(schema, tags=[tag])).default
    announce_to_inductor(operator)
    return operator

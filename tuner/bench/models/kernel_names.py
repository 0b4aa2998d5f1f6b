"""Whose product a kernel computes, by its name. Only the card knows what ran: a graph replays without Python."""

import re
from collections.abc import Sequence

Kernels = Sequence[tuple[str, float]]  # with their microseconds

_OURS = re.compile(r"tilewright_|portable_gemm")
_TORCHS = re.compile(r"nvjet|cublas|gem[mv]|splitKreduce|triton_tem_", re.IGNORECASE)
_NO_PRODUCT = re.compile(
    r"^triton_(poi|red|per|for)_|logit_gradient|quantize|fmha|flash|sdpa"
)  # Inductor names a kernel after its neighbours


def our_share(kernels: Kernels) -> float | None:
    """Of the time of the products, without fused attention."""
    products = [(name, time_us) for name, time_us in kernels if not _NO_PRODUCT.search(name)]
    ours = sum(time_us for name, time_us in products if _OURS.match(name))
    total = sum(time_us for name, time_us in products if _OURS.match(name) or _TORCHS.search(name))
    return ours / total if total else None

"""How every model of time combines limits that overlap."""

from typing import Any


def rounded_max(sharpness: float, *limits: Any) -> Any:
    """Of numbers or arrays. Overlap is never perfect, so the lesser limits count a little; less, the sharper it is."""
    return sum(limit**sharpness for limit in limits) ** (1 / sharpness)

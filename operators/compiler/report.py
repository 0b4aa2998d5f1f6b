"""What the back end fused, and what it did not and why."""

import json
import sys
from dataclasses import dataclass
from typing import NamedTuple

_PREFIX = "tilewright "


class Entry(NamedTuple):
    phase: str  # "forward" or "backward"
    layers: str  # the modules that the products are in, if any
    problem: str
    fused: tuple[str, ...] | None  # None where Inductor keeps the product
    left: tuple[str, ...]  # each is a thing that was not fused, and the reason
    times: int = 1


@dataclass(frozen=True, slots=True)
class FusionReport:
    entries: tuple[Entry, ...]

    def count(self, kind: str, phase: str | None = None) -> int:
        """How many launches have this kind of fusion."""
        return sum(it.times for it in self.entries if kind in (it.fused or ()) and phase in (None, it.phase))

    def __str__(self) -> str:
        lines = []
        for it in self.entries:
            lines.append(f"{it.times} x {it.phase} {it.layers and it.layers + ': '}{it.problem}")
            lines += [f"    fused: {', '.join(it.fused)}"] if it.fused else []
            lines += [f"    not fused: {reason}" for reason in it.left]
        return "\n".join(lines) or 'The back end "tilewright" has compiled no product.'


def fusion_report(clear: bool = False) -> FusionReport:
    """Of every graph that this process has compiled, or taken from Inductor's caches, since the last `clear`."""
    if f"{__package__}.inductor" not in sys.modules:
        return FusionReport(())
    from tilewright.operators.compiler.inductor import counters

    counts, entries = counters(), []
    for key in [key for key in counts if key.startswith(_PREFIX)]:
        phase, layers, problem, fused, left = json.loads(key.removeprefix(_PREFIX))
        entries.append(Entry(phase, layers, problem, None if fused is None else tuple(fused), tuple(left), counts[key]))
        if clear:
            del counts[key]
    return FusionReport(tuple(entries))


def add(entry: Entry) -> None:
    """Among Inductor's counters, which its caches keep."""
    from tilewright.operators.compiler.inductor import counters

    counters()[_PREFIX + json.dumps(entry[:-1])] += entry.times

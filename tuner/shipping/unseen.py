"""A new suite for each recording, of shapes whose weights are in no table and no calibration."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from tilewright.kernels.problem import Grouping, Problem
from tilewright.tuner.calibration.problems import calibration_problems, log_uniform, untuned_problems
from tilewright.tuner.shipping.tables import Part, problems_of
from tilewright.tuner.workloads import Entry, Workload
from tilewright.tuner.workloads.fusions import with_fusion

_WIDTHS = range(2048, 8192 + 1, 256)  # of a decoder
_SMALL_FLOPS = 3e9


def draw(seed: int) -> Workload:
    """The first five groups are those of the dense suite, with its ragged shapes among the mid ones."""
    rng = random.Random(seed)
    known = [*calibration_problems(), *untuned_problems(), *(it for part in Part for it in problems_of(part))]
    seen = {(problem.n, problem.k) for problem in known}
    size = partial(log_uniform, rng)

    def layer(m: int) -> Problem:
        """A projection of attention, or one of an MLP's."""
        width = rng.choice(_WIDTHS)
        joined, inner = (256 * round(width * rng.uniform(*factors) / 256) for factors in ((1.25, 3), (2.5, 4)))
        return Problem.of(m, *rng.choice([(width, width), (joined, width), (inner, width), (width, inner)]))

    def small() -> Problem:
        problem = Problem.of(size(8, 2048), size(256, 4096, 128), size(256, 8192, 128))
        return problem if problem.flops < _SMALL_FLOPS and problem.n * problem.k < 8e6 else small()

    def backward() -> Problem:
        """The gradient of an input, or of a weight."""
        it = layer(size(2048, 8192, 512))
        return rng.choice([Problem.of(it.m, it.k, it.n, b_major="n"), Problem.of(it.n, it.k, it.m, "bf16", "m", "n")])

    def in_fp8() -> Problem:
        it = layer(size(4, 8192, 4))
        return with_fusion(Problem.of(it.m, it.n, it.k, "e4m3"), rng.choice(["tensor_scales", "row_scales"]))

    def grouped() -> Problem:
        groups, sides = rng.choice([8, 16, 32, 64]), [size(768, 4096, 128), rng.choice(_WIDTHS)]
        n, k = rng.sample(sides, 2)
        return Problem.of(groups * size(8, 512), n, k, batch=groups, grouping=Grouping.M)

    def unseen(make: Callable[[], Problem]) -> Iterator[Problem]:
        return (problem for problem in iter(make, None) if (problem.n, problem.k) not in seen)

    groups: dict[str, tuple[int, Callable[[], Problem]]] = {
        "decode": (14, lambda: layer(size(1, 128))),
        "small": (12, small),
        "mid": (18, lambda: layer(size(129, 1500))),
        "large": (8, lambda: layer(size(2048, 8192, 8))),
        "backward": (8, backward),
        "fp8": (8, in_fp8),
        "grouped": (6, grouped),
    }
    workload = Workload(
        Entry(problem, group=group)
        for group, (count, make) in groups.items()
        for problem in islice(unseen(make), count)
    )
    workload.name = f"unseen {seed}"
    return workload

"""What a call would run, and what else could."""

from dataclasses import dataclass, field
from typing import Any

from tilewright.kernels.config import Config
from tilewright.kernels.errors import UnsupportedError
from tilewright.kernels.family import GENERATED, family, why_no_family
from tilewright.kernels.gpu import H100, Gpu
from tilewright.kernels.plan import Kernel
from tilewright.kernels.posing.terms import Operands
from tilewright.kernels.problem import Problem
from tilewright.operators import api, devices, dispatch, launching, routing, settings
from tilewright.operators.api import Array
from tilewright.operators.choice import Choice, Origin
from tilewright.operators.form import Form, check, named, posed


def explain(a: Array, b: Array, c: Array | None = None, **like_gemm: Any) -> Choice:
    """What `gemm` would run for these arguments, and why. It neither compiles nor launches.

    With `offsets` it explains `grouped_gemm`, and with `gated=True`, `gated_linear` on the stacked weight `b.T`.
    """
    options, (form, operands) = settings.current(), _described(a, b, c, like_gemm)
    if reason := routing.why_not_ours(operands):
        return launching.without_kernel(reason, form, options)
    if 0 in check(form, operands):
        return Choice(None, Origin.FALLBACK, "The result is empty, so nothing runs.")
    try:
        placed, index = launching.pose_on_gpu(form, operands)
    except UnsupportedError as error:
        return launching.without_kernel(str(error), form, options)
    if options.frozen:  # only loading tells which cubins are missing
        return launching.load(form, placed, index, options)[0]
    return dispatch.choose(placed.problem, devices.describe(index), options, form.config)


@dataclass(frozen=True, slots=True)
class Candidate:
    """One config that can run a problem."""

    config: Config
    predicted_us: float
    _problem: Problem = field(repr=False)
    _gpu: Gpu = field(repr=False)

    def source(self) -> str:
        """The kernel's CUDA source."""
        return self._kernels()[0].source

    def compile(self) -> bytes:
        """The kernel's cubin, which is then in the cache. It needs no GPU."""
        images = [dispatch.cubins().get(kernel).image for kernel in self._kernels()]
        return images[0]

    def run(self, a: Array, b: Array, c: Array | None = None, **like_gemm: Any) -> Any:
        """`gemm` with this config pinned."""
        return api.multiply_any(a, b, c, config=self.config, **like_gemm)

    def _kernels(self) -> tuple[Kernel, ...]:
        return family(self.config.family).kernels(self.config, self._problem, self._gpu)


def get_operators(a: Array, b: Array, c: Array | None = None, **like_gemm: Any) -> list[Candidate]:
    """Every config that can run the call, by family and then by predicted time. Off a GPU, they are an H100's."""
    form, operands = _described(a, b, c, like_gemm)
    if reason := routing.why_not_ours(operands):
        raise UnsupportedError(reason)
    check(form, operands)
    problem, index = posed(form, operands).problem, devices.gpu_index(operands["a"].device)
    gpu, keeps_k_whole = H100 if index is None else devices.describe(index), settings.current().batch_invariant
    families = [family(name) for name in GENERATED if not family(name).why_unsupported(problem, gpu)]
    if not families:
        raise UnsupportedError(f"No family takes {problem} ({why_no_family(problem, gpu)}).")
    return [
        Candidate(config, predicted_us, problem, gpu)
        for each in families
        for config, predicted_us in each.ranked(problem, gpu)
        if not (keeps_k_whole and config.splits_k)
    ]


def _described(a: Array, b: Array, c: Array | None, like_gemm: dict[str, Any]) -> tuple[Form, Operands]:
    a, b, _ = api.oriented(a, b, c, like_gemm)
    form, values, _ = api.describe(a, b, c, **like_gemm)
    return form, routing.normalised(named(form, routing.autocast(form, values)))[0]

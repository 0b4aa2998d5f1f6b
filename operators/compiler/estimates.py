"""What launches will take on the card, by the cost model alone."""

from contextlib import suppress
from functools import lru_cache

import torch

from tilewright.kernels.common.epilogue.precision import stored_dtypes
from tilewright.kernels.config import FamilyName
from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.program import InputKind
from tilewright.kernels.errors import TilewrightError
from tilewright.kernels.family import best_family, family
from tilewright.kernels.gpu import H100, Gpu
from tilewright.kernels.problem import Problem
from tilewright.kernels.runtime.pool import Priority
from tilewright.operators import devices, dispatch, settings, torch_estimate
from tilewright.operators.compiler.nodes import Unfit

_LONG_WHEN_EXACT = ("div", "pow", "erf", "ndtr", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh", "sin", "cos")


def card_for(device: torch.device) -> Gpu | None:
    """Graphs on the CPU and the meta device are rewritten for an H100, so that they can be checked and recorded."""
    if (index := devices.gpu_index(device)) is not None:
        return devices.describe(index)
    return H100 if device.type in ("cpu", "meta") else None


def time_us(problem: Problem, gpu: Gpu) -> float:
    """Of the kernel or of torch, whichever untuned dispatch takes. It raises `Unfit` if no fast kernel takes it."""
    found = _time_us(problem, gpu)
    if isinstance(found, str):
        raise Unfit(found)
    return found


@lru_cache(maxsize=4096)
def _time_us(problem: Problem, gpu: Gpu) -> float | str:
    best = best_family(problem, gpu)
    if best is None or best.name is FamilyName.PORTABLE:
        return f"no Hopper kernel takes it ({family(FamilyName.HOPPER).why_unsupported(problem, gpu)})"
    if torch_estimate.why_torch_is_always_faster(best.name, problem, native=True) and problem.dtype.bits > 16:
        return "our kernel would first copy an operand that cuBLAS reads in place"
    if torch_estimate.why_fp32_is_torchs(problem, gpu):
        return "untuned fp32 of this shape is torch's on this card"
    if _is_slow_beyond_the_model(problem):
        return "an fp32 result needs exact functions, which are too slow beside a matrix input"
    configs = best.shortlist(problem, gpu)
    times_us = best.predict_us(configs, problem, gpu)
    ours_us, config = float(times_us.min()), configs[int(times_us.argmin())]
    is_torchs = torch_estimate.why_torch_is_faster(config, ours_us, problem, gpu, native=False)
    return torch_estimate.expected_torch_us(problem, gpu) if is_torchs else ours_us


def _is_slow_beyond_the_model(problem: Problem) -> bool:
    program = problem.epilogue
    reads_matrix = any(
        given.kind is InputKind.MATRIX for name, given in program.tensors.items() if name not in program.totalled
    )
    return reads_matrix and DType.FP32 in stored_dtypes(problem) and not program.ops.isdisjoint(_LONG_WHEN_EXACT)


def start_compiling(problem: Problem, device: torch.device) -> None:
    """So that the kernels compile while Inductor does."""
    options, index = settings.current(), devices.gpu_index(device)
    if index is not None and options.precompile and not options.frozen:
        gpu = devices.describe(index)
        with suppress(TilewrightError):  # the call that needs the kernel will meet the same error
            if config := dispatch.choose(problem, gpu, options).config:
                for kernel in family(config.family).kernels(config, problem, gpu):
                    settings.cubins(options).prefetch(kernel, Priority.SOON)

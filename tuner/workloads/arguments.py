"""The workload arguments and options that every command shares."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.problem import Major
from tilewright.tuner.tables import remark
from tilewright.tuner.workloads.reading import read_workloads
from tilewright.tuner.workloads.settings import ReadSettings
from tilewright.tuner.workloads.spelling import is_tf32, parse_dtype, parse_whole
from tilewright.tuner.workloads.workload import Workload


def takes_workload(command: Callable[..., None]) -> Callable[..., None]:
    """Show `command`'s parameter `workload` to typer as the arguments and options that describe one."""
    shared = inspect.signature(_read).parameters
    own = [each for name, each in inspect.signature(command, eval_str=True).parameters.items() if name != "workload"]
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (*shared.values(), *own)]

    @functools.wraps(command)
    def with_workload(**given: Any) -> None:
        workload = _read(**{name: given.pop(name) for name in shared if name in given})
        command(workload=workload, **given)

    with_workload.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_workload.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_workload


def _option(*names: str, metavar: str | None = None, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel="Workload")


def _read(
    sources: Annotated[list[str], typer.Argument(metavar="WORKLOAD...", help="MxNxK, a built-in suite or a file.")],
    dtype: Annotated[str | None, _option(help="For a model, and where none is named.")] = None,
    a_major: Annotated[str, _option(metavar="k|m", help="A's axis of stride 1, where none is named.")] = "k",
    b_major: Annotated[str, _option(metavar="k|n", help="B's axis of stride 1, where none is named.")] = "k",
    tokens: Annotated[str, _option(metavar="M,...", help="Token counts, for a model's config.json.")] = "",
    tp: Annotated[str, _option(metavar="RANKS,...", help="Tensor-parallel sizes, for a model.")] = "1",
    fused: Annotated[bool, _option("--fused/--unfused", help="Join a model's q, k and v, and its gate and up.")] = True,
    transformers: Annotated[
        bool, _option("--transformers", help="A model's layers as transformers runs them.")
    ] = False,
    backward: Annotated[bool, _option("--backward", help="Add the two backward products of a model's layers.")] = False,
    group: Annotated[str, _option(metavar="NAME,...", help="Keep only these groups.")] = "",
) -> Workload:
    settings = ReadSettings(
        dtype=parse_dtype(dtype) if dtype else None,
        tf32=is_tf32(dtype or ""),
        a_major=_major(a_major, "--a-major", Major.M),
        b_major=_major(b_major, "--b-major", Major.N),
        tokens=tuple(parse_whole(item, "--tokens") for item in _items(tokens)),
        tp=tuple(parse_whole(item, "--tp") for item in _items(tp)),
        fused=fused,
        transformers=transformers,
        backward=backward,
        groups=_items(group),
    )
    workload = read_workloads(*sources, settings=settings)
    for sentence in workload.notes:
        remark(sentence)
    return workload


def _items(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def _major(text: str, option: str, other: Major) -> Major:
    if text.lower() not in (Major.K, other):
        raise ArgumentError(f"Expected {option} to be k or {other}, but got {text!r}.")
    return Major(text.lower())

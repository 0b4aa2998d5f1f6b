"""Options: the environment's values, under the process's, under this thread's. They say where the store is."""

import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.kernels.errors import ArgumentError, ArgumentTypeError
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.problem import Problem
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.results.home import Home
from tilewright.results.record import Key

_FLAG_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True, eq=False)
class Options:
    """The options in force. They hash by identity, which costs a call's key nothing."""

    home: Path | None = None
    fallback: bool = True
    fast_launch: bool = True
    pdl: bool = True
    batch_invariant: bool = False
    sm_limit: int | None = None
    frozen: bool = False
    precompile: bool = True

    @property
    def may_fall_back(self) -> bool:
        return self.fallback and not self.batch_invariant

    @cached_property
    def as_overrides(self) -> str:
        return _encode(asdict(self))


NAMES = tuple(field.name for field in fields(Options))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.overrides = ""  # JSON, so that torch.compile can guard on it and a graph can carry it


class _InForce(dict[str, Options]):
    """The options for each text of overrides; the empty text has the process's own."""

    def __missing__(self, overrides: str) -> Options:
        with _changing:
            found = replace(self[""], **_checked(json.loads(overrides))) if overrides else _from_environment()
            return self.setdefault(overrides, found)


thread = _Thread()
in_force = _InForce()
_changing = threading.RLock()
# For a cache that cannot look at the options on each call. A new winner counts as a change.
on_change: list[Callable[[], object]] = []
on_thread_change: list[Callable[[], object]] = []


def current() -> Options:
    return in_force[thread.overrides]


_home_at = lru_cache(maxsize=16)(Home.at)


def home(options: Options | None = None) -> Home:
    return _home_at((options or current()).home)


def cubins(options: Options | None = None) -> CubinCache:
    options = options or current()
    return CubinCache(home(options).cubins, options.frozen)


def key_of(problem: Problem, gpu: Gpu, options: Options | None = None) -> Key:
    options = options or current()
    return Key(gpu.name, problem, options.batch_invariant, options.sm_limit)


class GlobalOptions:
    """The process's options, as attributes. Every instance shows and changes the same ones."""

    __slots__ = ()

    if TYPE_CHECKING:
        home: Path | None
        fallback: bool
        fast_launch: bool
        pdl: bool
        batch_invariant: bool
        sm_limit: int | None
        frozen: bool
        precompile: bool

    def __getattr__(self, name: str) -> Any:
        if name not in NAMES:
            raise AttributeError(_unknown(name))
        return getattr(in_force[""], name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.restore({name: value})

    def __dir__(self) -> list[str]:
        return [*NAMES, "restore", "save"]

    def __repr__(self) -> str:
        return f"GlobalOptions({', '.join(f'{name}={value!r}' for name, value in self.save().items())})"

    def save(self) -> dict[str, Any]:
        return asdict(in_force[""])

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Sets the options that `saved` names: all of them, or none if one is wrong."""
        with _changing:
            changed = replace(in_force[""], **_checked(saved))
            in_force.clear()
            in_force[""] = changed
        notify(on_change)


@contextmanager
def options(**changes: Any) -> Iterator[None]:
    """Changes options inside a `with` block, for this thread only. A backward pass keeps its forward pass's."""
    with overriding(_encode(json.loads(thread.overrides or "{}") | _checked(changes))):
        yield


@contextmanager
def overriding(overrides: str) -> Iterator[None]:
    previous, thread.overrides = thread.overrides, overrides
    notify(on_thread_change)
    try:
        yield
    finally:
        thread.overrides = previous
        notify(on_thread_change)


def notify(listeners: list[Callable[[], object]]) -> None:
    for listener in listeners:
        listener()


def _encode(values: Mapping[str, Any]) -> str:
    return json.dumps(values, sort_keys=True, default=str) if values else ""


def _checked(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _checked_value(name, value) for name, value in values.items()}


def _checked_value(name: str, value: Any) -> Any:
    if name not in NAMES:
        raise ArgumentError(_unknown(name))
    if name == "home":
        if not isinstance(value, str | os.PathLike | None):
            raise ArgumentTypeError(f"Expected the option home to be a path or None, but got {value!r}.")
        return None if value is None else Path(value).expanduser().absolute()
    if name == "sm_limit":
        if value is not None and (type(value) is not int or value < 1):
            raise ArgumentError(f"Expected the option sm_limit to be a positive integer or None, but got {value!r}.")
    elif not isinstance(value, bool):
        raise ArgumentTypeError(f"Expected the option {name} to be True or False, but got {value!r}.")
    return value


def _unknown(name: str) -> str:
    return f"Expected one of the options {', '.join(NAMES)}, but got {name!r}."


def _from_environment() -> Options:
    texts = {name: os.environ.get(f"TILEWRIGHT_{name.upper()}", "").strip() for name in NAMES}
    return Options(**_checked({name: _parse(name, text) for name, text in texts.items() if text}))


def _parse(name: str, text: str) -> Any:
    if name == "home":
        return text
    if name == "sm_limit":
        if text.lower() == "none":
            return None
        if text.isdecimal():
            return int(text)
    elif text.lower() in _FLAG_WORDS:
        return _FLAG_WORDS[text.lower()]
    expected = "a positive integer or none" if name == "sm_limit" else "true or false"
    raise ArgumentError(f"Expected TILEWRIGHT_{name.upper()} to be {expected}, but got {text!r}.")

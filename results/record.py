"""A record is the outcome of tuning one key: one line of a store."""

import json
from dataclasses import dataclass, field, fields, replace
from hashlib import sha256
from typing import Any, Self

from tilewright.kernels.config import Config
from tilewright.kernels.errors import ConfigError
from tilewright.kernels.family import fingerprint, why_illegal
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.problem import Problem
from tilewright.results.files import build, check_noise, check_times, check_types, fields_of, now, to_text

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Key:
    """Everything that a winner depends on. `pdl` is not here: it changes neither what is legal nor any result."""

    gpu: str  # the card's name
    problem: Problem
    batch_invariant: bool = False
    sm_limit: int | None = None

    def __post_init__(self) -> None:
        check_types(self, gpu=str, batch_invariant=bool, sm_limit=int | None)

    def with_m(self, m: int) -> Self:
        return replace(self, problem=self.problem.with_m(m))

    @property
    def slug(self) -> str:
        """A name for this key's files and studies."""
        problem, digest = self.problem, sha256(to_text(self).encode()).hexdigest()[:12]
        return f"{problem.m}x{problem.n}x{problem.k}-{problem.dtype}-{digest}"

    def to_json(self) -> dict[str, Any]:
        options = {"gpu": self.gpu, "batch_invariant": self.batch_invariant, "sm_limit": self.sm_limit}
        return self.problem.to_json() | options

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        problem = dict(data)
        options = {name: problem.pop(name) for name in ("gpu", "batch_invariant", "sm_limit")}
        return cls(problem=read_problem(problem), **options)

    def allows(self, config: Config) -> bool:
        """Whether its options leave this config open."""
        fits = self.sm_limit is None or config.least_ctas <= self.sm_limit
        return fits and not (self.batch_invariant and config.splits_k)

    @property
    def options(self) -> list[str]:
        """Those that are set, for people."""
        notes = {"batch-invariant": self.batch_invariant, f"sm_limit={self.sm_limit}": self.sm_limit}
        return [note for note, holds in notes.items() if holds]

    @property
    def label(self) -> str:
        """All but the card, for people."""
        return " ".join([str(self.problem), *self.options])

    def __str__(self) -> str:
        return f"{self.label} on {self.gpu}"


def read_problem(data: dict[str, Any]) -> Problem:
    problem = Problem.from_json(data)
    check_types(problem, m=int, n=int, k=int, batch=int)
    check_types(problem, a_aligned=bool, b_aligned=bool, out_aligned=bool, block_scaled=bool)
    return problem


def read_gpu(data: dict[str, Any]) -> Gpu:
    gpu = Gpu(**data)
    check_types(gpu, name=str, capability=int, sm_count=int, smem_per_sm_bytes=int)
    return gpu


@dataclass(frozen=True)
class ForeignConfig(Config):
    """A config of another release, which this one cannot run but writes back as it came."""

    text: str

    @property
    def splits_k(self) -> bool:
        raise ConfigError(f"Expected a config of this release, but got {self.text}.")

    def knobs(self) -> dict[str, int]:
        return {}

    def to_json(self) -> dict[str, Any]:
        return json.loads(self.text)

    def __str__(self) -> str:
        return self.text


def read_config(data: dict[str, Any]) -> Config:
    if not isinstance(data, dict):
        raise TypeError(f"a config is an object, not {data!r}")
    try:
        return Config.from_json(data)
    except ConfigError:
        return ForeignConfig(to_text(data))


@dataclass(frozen=True, slots=True)
class Record:
    key: Key
    config: Config  # our best, even if torch won
    time_us: float
    torch_us: float | None  # None where torch was not raced
    noise: float = 0.0  # the spread between rounds, as a share of the time
    fingerprint: str | None = None  # of the kernels that were measured; by default, this release's
    versions: dict[str, str] = field(default_factory=dict, hash=False)
    measured_at: str = field(default_factory=now)
    replayed: bool = False  # looked up in a recorded sweep, so no measurement of any machine in use

    def __post_init__(self) -> None:
        if self.fingerprint is None and not isinstance(self.config, ForeignConfig):
            object.__setattr__(self, "fingerprint", fingerprint(self.config.family))
        check_types(self, time_us=int | float, fingerprint=str, versions=dict, measured_at=str, replayed=bool)
        check_times(self, "time_us", "torch_us")
        check_noise(self.noise)
        for name in ("time_us", "torch_us", "noise"):  # a tool that rewrites 10.0 as 10 has not made another record
            if isinstance(number := getattr(self, name), int):
                object.__setattr__(self, name, float(number))

    @property
    def torch_won(self) -> bool:
        return self.torch_us is not None and self.torch_us < self.time_us

    @property
    def speedup(self) -> float | None:
        """torch's time over ours."""
        return self.torch_us and self.torch_us / self.time_us

    @property
    def stale(self) -> bool:
        """Measured on other kernels than this release's. It keeps serving while its config is legal."""
        return isinstance(self.config, ForeignConfig) or self.fingerprint != fingerprint(self.config.family)

    def why_unusable(self, gpu: Gpu | None) -> str | None:
        """Why dispatch skips this record. Legality depends on the card, so it is not judged without one."""
        if isinstance(self.config, ForeignConfig):
            return "this release cannot read its config"
        return why_illegal(self.config, self.key.problem, gpu) if gpu else None

    def preference(self) -> tuple[bool, float, str]:
        """Sorts the records of a key, best first. It is a total order, so the order of reading never matters."""
        return self.stale, self.time_us, self.to_line()

    def to_line(self) -> str:
        return to_text({"format": FORMAT, **fields_of(self)})

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """From a line's fields, less `format`."""
        stored = {each.name: data[each.name] for each in fields(cls)}  # the defaults are for new measurements only
        if unknown := data.keys() - stored.keys():
            raise ValueError(f"it has an unknown field {min(unknown)!r}")
        key, config = Key.from_json(data["key"]), read_config(data["config"])
        return build(cls, stored, key=key, config=config, fingerprint=str(data["fingerprint"]))

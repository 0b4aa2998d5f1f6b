"""Which kernel runs a problem. It needs no GPU, and neither measures nor compiles."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial

from tilewright.kernels.config import Config, FamilyName
from tilewright.kernels.dtypes import DType
from tilewright.kernels.errors import ConfigError, UnsupportedError
from tilewright.kernels.family import Family, best_family, family, why_illegal, why_no_family
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.problem import MAX_EXTENT, Problem
from tilewright.operators import launch_cache, settings, torch_estimate
from tilewright.operators.settings import Options
from tilewright.results.home import SHIPPED
from tilewright.results.record import Key, Record
from tilewright.results.spacing import Spacing

NEAR = 4  # a winner says little about an M more than this many times larger or smaller
NEIGHBOURS_EACH_SIDE = 2
WINNERS_CREDIT = 1.05  # a winner has proved itself and needs no compile, so it may be predicted this much slower
RELATIVES_CREDIT = 1.02  # on another card it has proved less
CLEARLY_FASTER = 1.1  # the lead that the models must give us here to outweigh torch's win on another card

Times = dict[Config, float]  # predicted microseconds


class Origin(StrEnum):
    PINNED = "pinned"  # the call named a config
    TUNED = "tuned"  # the user's store
    SHIPPED = "shipped"  # the package's table for this GPU
    NEAREST = "nearest"  # the winners at neighbouring M
    RELATIVE = "relative"  # the winners of a similar card or with no SM limit, at this and neighbouring M
    MODEL = "model"  # the cost model alone
    FALLBACK = "fallback"  # no kernel of ours can run


@dataclass(frozen=True, slots=True)
class Choice:
    config: Config | None  # None where torch runs
    origin: Origin
    reason: str
    problem: Problem | None = None  # None for a call that no kernel could take

    @property
    def family(self) -> FamilyName:
        return self.config.family if self.config else FamilyName.TORCH

    def __str__(self) -> str:
        return f"{self.config or self.family} ({self.origin}): {self.reason}"


def forget_choices() -> None:
    """Makes the next call of every shape look in the store again."""
    launch_cache.forget()
    settings.notify(settings.on_change)


def choose(problem: Problem, gpu: Gpu, options: Options | None = None, config: Config | None = None) -> Choice:
    return next(choices(problem, gpu, options or settings.current(), config))


def choices(
    problem: Problem, gpu: Gpu, options: Options, config: Config | None = None, native: bool = False
) -> Iterator[Choice]:
    """At least one, best first. The later ones stand in for a kernel that turns out not to load.

    `native` says that the call is one of torch's own operators, so that torch needs no more than that for it.
    """
    if config is not None:
        yield _pinned(config, problem, gpu, options)
    elif preferred := best_family(problem, gpu):
        found = _Search(problem, gpu, options, preferred, native).choices()
        yield next(found, None) or fallback(f"The options leave no config for {problem}.", options, problem)
        yield from found
    else:
        yield fallback(f"No family takes {problem} ({why_no_family(problem, gpu)}).", options, problem)


def candidates(problem: Problem, gpu: Gpu, options: Options, native: bool = False) -> list[Config]:
    """Every config that may be chosen at some M, the winners first."""
    preferred = best_family(problem, gpu)
    return _Search(problem, gpu, options, preferred, native).candidates() if preferred else []


def fallback(reason: str, options: Options, problem: Problem | None = None) -> Choice:
    if not options.may_fall_back:
        option = "batch_invariant" if options.batch_invariant else "fallback=False"
        raise UnsupportedError(f"{reason} The option {option} forbids running torch instead.")
    return Choice(None, Origin.FALLBACK, reason, problem)


def _pinned(config: Config, problem: Problem, gpu: Gpu, options: Options) -> Choice:
    if reason := why_illegal(config, problem, gpu):
        raise ConfigError(f"The config `{config}` cannot run {problem}: {reason}.")
    if options.batch_invariant and (flaw := config.why_batch_variant(problem.epilogue)):
        raise ConfigError(f"The config `{config}` {flaw}, which the option batch_invariant forbids.")
    return Choice(config, Origin.PINNED, "The call names this config.", problem)


def _serving(key: Key) -> list[Key]:
    """A winner of the normal mode serves batch-invariant calls too, if it keeps K whole."""
    return [key, replace(key, batch_invariant=False)] if key.batch_invariant else [key]


class _Search:
    def __init__(self, problem: Problem, gpu: Gpu, options: Options, preferred: Family[Config], native: bool) -> None:
        self._problem, self._gpu, self._preferred, self._native = problem, gpu, preferred, native
        # torch would take every SM. Its times are those of plain weights, but it would have to dequantise a packed one.
        self._torch_may_win = options.may_fall_back and not options.sm_limit and not problem.weight_format
        self._stores = {Origin.TUNED: settings.home(options).store, Origin.SHIPPED: SHIPPED.store}
        self._key, self._clustered_sms = settings.key_of(problem, gpu, options), gpu.clustered_sms

    def choices(self) -> Iterator[Choice]:
        for origin, store in self._stores.items():
            for key in _serving(self._key):
                if (record := store.find(key, self._gpu)) and self._heeds(record):
                    yield self._measured(record, origin)
        may_be_torchs = self._torch_may_win and self._preferred.name is FamilyName.HOPPER
        if may_be_torchs and (reason := torch_estimate.why_fp32_is_torchs(self._problem, self._gpu)):
            yield Choice(None, Origin.MODEL, reason, self._problem)
        neighbours = self._neighbours(self._key) or self._of_nearest_relative(self._neighbours)
        if not neighbours and (reason := self._why_never_untuned()):  # known without the cost model, which is slow
            yield Choice(None, Origin.MODEL, reason, self._problem)
        shortlist = self._shortlist()
        times_us = self._predict_us([*shortlist, *(record.config for record in neighbours)])
        for record in neighbours:  # fewer rows take no longer than were measured, whatever the model says
            is_comparable = self._is_own(record) and record.spacing is Spacing.AFTER_KERNEL
            if is_comparable and record.key.problem.m > self._problem.m:
                times_us[record.config] = min(times_us[record.config], record.score_us)
        shortlist.sort(key=times_us.__getitem__)
        yield from self._nearest(neighbours, times_us, min(map(times_us.__getitem__, shortlist), default=math.inf))
        for config in shortlist:
            yield from self._modelled(config, times_us[config])

    def candidates(self) -> list[Config]:
        at_any_m = partial(self._records, each_side=MAX_EXTENT)
        winners = [record.config for record in at_any_m(self._key)]
        if self._why_never_untuned():
            return winners
        return [*winners, *(record.config for record in self._of_nearest_relative(at_any_m)), *self._shortlist()]

    def _shortlist(self) -> list[Config]:
        return list(filter(self._allows, self._preferred.shortlist(self._problem, self._gpu)))

    def _why_never_untuned(self) -> str | None:
        if not self._torch_may_win:
            return None
        return torch_estimate.why_torch_is_always_faster(self._preferred.name, self._problem, self._native)

    def _allows(self, config: Config) -> bool:
        """Families add in different orders, so the bits of a row are the same only within one."""
        keeps_bits = config.family is self._preferred.name or not self._key.batch_invariant
        return keeps_bits and self._key.allows(config) and self._clustered_sms[config.least_ctas - 1] > 0

    def _is_own(self, record: Record) -> bool:
        """Whether it was timed on the SMs that this call has."""
        return (record.key.gpu, record.key.sm_limit) == (self._key.gpu, self._key.sm_limit)

    def _heeds(self, record: Record) -> bool:
        """A store may have tuned fp32 when only a lesser family took it. That torch won then says nothing now."""
        lost_with_lesser = record.torch_won and record.config.family is not self._preferred.name
        return self._allows(record.config) and not (lost_with_lesser and self._problem.dtype is DType.FP32)

    def _measured(self, record: Record, origin: Origin) -> Choice:
        torchs = "" if record.torch_us is None else f", and torch took {record.torch_us:.1f} us"
        reason = f"Our best config took {record.time_us:.1f} us{torchs}."
        config = None if self._torch_won(record) else record.config
        return Choice(config, origin, reason, self._problem)

    def _torch_won(self, record: Record) -> bool:
        if not (self._torch_may_win and record.torch_won and record.torch_us):
            return False
        return (
            record.torch_us + torch_estimate.guarding_us(record.key.problem, self._gpu, self._native) < record.time_us
        )

    def _records(self, owner: Key, each_side: int) -> list[Record]:
        """That key's winners at this M and on each side of it, as far as this card can run them."""
        return [
            record
            for store in self._stores.values()
            for key in _serving(owner)
            for record in [store.find(key, self._gpu), *store.neighbours(key, self._gpu, each_side=each_side)]
            if record and self._heeds(record)
        ]

    def _of_nearest_relative(self, records_of: Callable[[Key], list[Record]]) -> list[Record]:
        return next(filter(None, map(records_of, self._key.relatives(self._gpu))), [])

    def _neighbours(self, owner: Key) -> list[Record]:
        """The winners at nearby M, nearest first. At one M, the user's comes before the shipped one."""
        found: dict[int, Record] = {}
        for record in self._records(owner, NEIGHBOURS_EACH_SIDE):
            if self._distance(record) <= NEAR:
                found.setdefault(record.key.problem.m, record)
        return sorted(found.values(), key=lambda record: (self._distance(record), record.key.problem.m))

    def _distance(self, record: Record) -> float:
        least, most = sorted((record.key.problem.m, self._problem.m))
        return most / least

    def _nearest(self, neighbours: Sequence[Record], times_us: Times, shortlisted_us: float) -> Iterator[Choice]:
        if not neighbours:
            return
        origin = Origin.NEAREST if self._is_own(neighbours[0]) else Origin.RELATIVE
        where = f" on the {neighbours[0].key.gpu}" * (origin is Origin.RELATIVE)
        where += " with no SM limit" * (neighbours[0].key.sm_limit != self._key.sm_limit)
        deciding = neighbours[: 1 if self._distance(neighbours[0]) == 1 else 2]
        if all(map(self._torch_won, deciding)) and not (origin is Origin.RELATIVE and self._clearly_wins(times_us)):
            reason = f"torch won at M = {' and '.join(str(each.key.problem.m) for each in deciding)}{where}."
            yield Choice(None, origin, reason, self._problem)
        for record in sorted(neighbours, key=lambda record: times_us[record.config]):
            m, predicted_us = record.key.problem.m, times_us[record.config]
            if predicted_us > (RELATIVES_CREDIT if origin is Origin.RELATIVE else WINNERS_CREDIT) * shortlisted_us:
                return
            if origin is Origin.RELATIVE:
                yield from self._torch_if_faster(record.config, predicted_us)
            reason = f"It won at M = {m}{where}, and we expect {predicted_us:.1f} us of it here."
            yield Choice(record.config, origin, reason, self._problem)

    def _clearly_wins(self, times_us: Times) -> bool:
        if not torch_estimate.is_estimated(self._problem, self._native):
            return False
        return CLEARLY_FASTER * min(times_us.values()) < torch_estimate.expected_torch_us(self._problem, self._gpu)

    def _torch_if_faster(self, config: Config, predicted_us: float) -> Iterator[Choice]:
        if self._torch_may_win and (
            reason := torch_estimate.why_torch_is_faster(config, predicted_us, self._problem, self._gpu, self._native)
        ):
            yield Choice(None, Origin.MODEL, reason, self._problem)

    def _modelled(self, config: Config, predicted_us: float) -> Iterator[Choice]:
        yield from self._torch_if_faster(config, predicted_us)
        reason = f"No tuned kernel suits it; the cost model expects {predicted_us:.1f} us."
        yield Choice(config, Origin.MODEL, reason, self._problem)

    def _predict_us(self, configs: Sequence[Config]) -> Times:
        """A cost model takes about as long for many configs as for one, so each is asked once."""
        usable, times_us = self._gpu.limited_to(self._key.sm_limit), Times()
        for name in {config.family for config in configs}:
            own = [config for config in configs if config.family is name]
            times_us.update(zip(own, family(name).predict_us(own, self._problem, usable).tolist(), strict=True))
        return times_us

"""Which kernel runs a problem. It needs no GPU, and neither measures nor compiles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from tilewright.kernels.config import Config
from tilewright.kernels.errors import ConfigError, UnsupportedError
from tilewright.kernels.family import Family, best_family, family, why_illegal, why_no_family
from tilewright.kernels.gpu import Gpu
from tilewright.kernels.problem import Grouping, Problem
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.operators import memo, rival, settings
from tilewright.operators.choice import Choice, Origin
from tilewright.operators.settings import Options
from tilewright.results.home import SHIPPED, Home
from tilewright.results.record import Key, Record

NEAR = 4  # a winner says little about an M more than this many times larger or smaller
NEIGHBOURS_EACH_SIDE = 2
WINNERS_CREDIT = 1.05  # a winner has proved itself and needs no compile, so it may be predicted this much slower

Times = dict[Config, float]  # predicted microseconds

_home_at = lru_cache(maxsize=16)(Home.at)


def home(options: Options | None = None) -> Home:
    return _home_at((options or settings.current()).home)


def cubins(options: Options | None = None) -> CubinCache:
    options = options or settings.current()
    return CubinCache(home(options).cubins, options.frozen)


def key_of(problem: Problem, gpu: Gpu, options: Options | None = None) -> Key:
    options = options or settings.current()
    return Key(gpu.name, problem, options.batch_invariant, options.sm_limit)


def forget_choices() -> None:
    """Makes the next call of every shape look in the store again."""
    memo.forget()


def choose(problem: Problem, gpu: Gpu, options: Options | None = None, config: Config | None = None) -> Choice:
    return next(choices(problem, gpu, options or settings.current(), config))


def choices(problem: Problem, gpu: Gpu, options: Options, config: Config | None = None) -> Iterator[Choice]:
    """At least one, best first. The later ones stand in for a kernel that turns out not to load."""
    if config is not None:
        yield _pinned(config, problem, gpu, options)
    elif preferred := best_family(problem, gpu):
        yield from _Search(problem, gpu, options, preferred).choices()
    else:
        yield fallback(f"No family takes {problem} ({why_no_family(problem, gpu)}).", options, problem)


def fallback(reason: str, options: Options, problem: Problem | None = None) -> Choice:
    if not options.may_fall_back:
        option = "batch_invariant" if options.batch_invariant else "fallback=False"
        raise UnsupportedError(f"{reason} The option {option} forbids running torch instead.")
    return Choice(None, Origin.FALLBACK, reason, problem)


def _pinned(config: Config, problem: Problem, gpu: Gpu, options: Options) -> Choice:
    if reason := why_illegal(config, problem, gpu):
        raise ConfigError(f"The config `{config}` cannot run {problem}: {reason}.")
    if options.batch_invariant and config.splits_k:
        raise ConfigError(f"The config `{config}` splits K, which the option batch_invariant forbids.")
    return Choice(config, Origin.PINNED, "The call names this config.", problem)


class _Search:
    def __init__(self, problem: Problem, gpu: Gpu, options: Options, preferred: Family[Config]) -> None:
        self._problem, self._gpu, self._preferred = problem, gpu, preferred
        # torch would take every SM, and its grouped kernels trust their offsets.
        self._torch_may_win = options.may_fall_back and not options.sm_limit and problem.grouping is Grouping.NONE
        self._stores = {Origin.TUNED: home(options).store, Origin.SHIPPED: SHIPPED.store}
        self._key = key = key_of(problem, gpu, options)
        # A winner of the normal mode serves batch-invariant calls too, if it keeps K whole.
        self._keys = [key, replace(key, batch_invariant=False)] if key.batch_invariant else [key]

    def choices(self) -> Iterator[Choice]:
        for origin, store in self._stores.items():
            for key in self._keys:
                if (record := store.find(key, self._gpu)) and self._allows(record.config):
                    yield self._measured(record, origin)
        neighbours = self._neighbours()
        shortlist = list(filter(self._allows, self._preferred.shortlist(self._problem, self._gpu)))
        times_us = self._predict_us([*shortlist, *(record.config for record in neighbours)])
        for record in neighbours:  # fewer rows take no longer than were measured, whatever the model says
            if record.key.problem.m > self._problem.m:
                times_us[record.config] = min(times_us[record.config], record.time_us)
        shortlist.sort(key=times_us.__getitem__)
        yield from self._nearest(neighbours, times_us, min(map(times_us.__getitem__, shortlist), default=math.inf))
        for config in shortlist:
            yield from self._modelled(config, times_us[config])

    def _allows(self, config: Config) -> bool:
        """Families add in different orders, so the bits of a row are the same only within one."""
        return self._key.allows(config) and (config.family is self._preferred.name or not self._key.batch_invariant)

    def _measured(self, record: Record, origin: Origin) -> Choice:
        rival_us = "" if record.torch_us is None else f", and torch took {record.torch_us:.1f} us"
        reason = f"Our best config took {record.time_us:.1f} us{rival_us}."
        config = None if record.torch_won and self._torch_may_win else record.config
        return Choice(config, origin, reason, self._problem)

    def _neighbours(self) -> list[Record]:
        """The winners at nearby M, nearest first. At one M, the user's comes before the shipped one."""
        found: dict[int, Record] = {}
        for store in self._stores.values():
            for key in self._keys:
                for record in store.neighbours(key, self._gpu, each_side=NEIGHBOURS_EACH_SIDE):
                    if self._distance(record) <= NEAR and self._allows(record.config):
                        found.setdefault(record.key.problem.m, record)
        return sorted(found.values(), key=lambda record: (self._distance(record), record.key.problem.m))

    def _distance(self, record: Record) -> float:
        least, most = sorted((record.key.problem.m, self._problem.m))
        return most / least

    def _nearest(self, neighbours: Sequence[Record], times_us: Times, shortlisted_us: float) -> Iterator[Choice]:
        if self._torch_may_win and neighbours and all(each.torch_won for each in neighbours[:2]):
            reason = f"torch won at M = {' and '.join(str(each.key.problem.m) for each in neighbours[:2])}."
            yield Choice(None, Origin.NEAREST, reason, self._problem)
        for record in sorted(neighbours, key=lambda record: times_us[record.config]):
            m, predicted_us = record.key.problem.m, times_us[record.config]
            if predicted_us > WINNERS_CREDIT * shortlisted_us:
                return
            reason = f"It won at M = {m}, and we expect {predicted_us:.1f} us of it here."
            yield Choice(record.config, Origin.NEAREST, reason, self._problem)

    def _modelled(self, config: Config, predicted_us: float) -> Iterator[Choice]:
        if self._torch_may_win and (reason := rival.why_torch_is_faster(config, predicted_us, self._problem)):
            yield Choice(None, Origin.MODEL, reason, self._problem)
        reason = f"No tuned kernel suits it; the cost model expects {predicted_us:.1f} us."
        yield Choice(config, Origin.MODEL, reason, self._problem)

    def _predict_us(self, configs: Sequence[Config]) -> Times:
        """A cost model takes about as long for many configs as for one, so each is asked once."""
        usable, times_us = self._gpu.limited_to(self._key.sm_limit), Times()
        for name in {config.family for config in configs}:
            own = [config for config in configs if config.family is name]
            times_us.update(zip(own, family(name).predict_us(own, self._problem, usable).tolist(), strict=True))
        return times_us

"""Times looked up in recorded sweeps, so that the real search can run with no GPU."""

from collections import deque
from collections.abc import Collection, Generator, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from statistics import median

from tilewright.kernels.config import Config
from tilewright.kernels.errors import StoreError
from tilewright.results.record import Key
from tilewright.results.searches import Sweep, Trial
from tilewright.tuner.measure.candidates import Candidate, Peer, RaceResults, Timing
from tilewright.tuner.measure.errors import MeasurementError
from tilewright.tuner.measure.methods import FINAL, Method
from tilewright.tuner.measure.timer import IN_FLIGHT, Callback

_SUFFIX = ".json.gz"


class Replay:
    """It stands for the card of the first sweep that it finds. Earlier folders win."""

    replayed = True

    def __init__(self, *folders: Path) -> None:
        self._paths = [path for folder in folders for path in sorted(folder.glob(f"*{_SUFFIX}"))]
        self._read = lru_cache(maxsize=4)(Sweep.read)
        if not self._paths:
            raise StoreError(f"Expected recorded sweeps in {' or '.join(map(str, folders))}, but found none.")
        first = self._read(self._paths[0])
        self.gpu, self.versions = first.gpu, first.versions

    def sweep(self, key: Key) -> Sweep:
        for path in self._paths:
            if path.name == key.slug + _SUFFIX and (sweep := self._read(path)).finished:
                return sweep
        shapes = ", ".join(dict.fromkeys(path.name.partition("-")[0] for path in self._paths))
        raise MeasurementError(f"There is no finished sweep of it to replay. There are sweeps of {shapes}.")

    def finished(self) -> list[Sweep]:
        """One for each key."""
        sweeps = (self._read(path) for path in reversed(self._paths))
        return list({sweep.key: sweep for sweep in sweeps if sweep.finished}.values())

    def known_configs(self, key: Key) -> Collection[Config]:
        return self.sweep(key).outcomes().keys()

    def expect(self, key: Key, configs: Iterable[Config]) -> None:
        """Nothing is run, so nothing needs compiling."""

    def load(self, key: Key) -> None:
        self._playback = Playback(self.sweep(key))

    def screen(self, configs: Iterable[Config]) -> Generator[Trial, None, None]:
        return self._playback.screen(configs)

    def race(
        self, candidates: Sequence[Candidate], method: Method = FINAL, meanwhile: Callback | None = None
    ) -> RaceResults:
        return self._playback.race(candidates)


class Playback:
    """The times of one sweep."""

    def __init__(self, sweep: Sweep) -> None:
        self._screened = {trial.config: trial for trial in sweep.trials}
        self._timings: dict[Candidate, Timing] = {
            config: Timing(time_us, sweep.noise) for config, time_us in settled_times_us(sweep).items()
        }
        if sweep.torch_us:
            self._timings[Peer.TORCH] = Timing(sweep.torch_us, sweep.noise)

    def screen(self, configs: Iterable[Config]) -> Generator[Trial, None, None]:
        """Answers lag as a card's do, so that a sampler knows no more here than it would there."""
        sent: deque[Trial] = deque()
        for config in configs:
            sent.append(self._screened[config])
            if len(sent) == IN_FLIGHT:
                yield sent.popleft()
        yield from sent

    def race(self, candidates: Sequence[Candidate]) -> RaceResults:
        timings = {candidate: self._timings[candidate] for candidate in candidates if candidate in self._timings}
        return RaceResults(
            timings, {candidate: "It was not recorded." for candidate in candidates if candidate not in timings}
        )


def settled_times_us(sweep: Sweep) -> dict[Config, float]:
    """What each config would do in a race. One that was only screened is scaled by how the leaders' times changed."""
    screened = {trial.config: trial.time_us for trial in sweep.trials if trial.time_us}
    raced = {trial.config: trial.time_us for trial in sweep.raced if trial.time_us}
    scale = median([time_us / screened[config] for config, time_us in raced.items()] or [1.0])
    sound = [config for config, trial in sweep.outcomes().items() if trial.time_us]
    return {config: raced.get(config) or scale * screened[config] for config in sound}

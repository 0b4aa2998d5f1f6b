"""`tuner.tune`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.tuner.flags import session_of
from tilewright.tuner.search.samplers import DEFAULT_SAMPLER
from tilewright.tuner.search.study import TRIALS
from tilewright.tuner.tables import remark
from tilewright.tuner.tuning.summary import COLUMNS, row, summary
from tilewright.tuner.workloads.reading import Source, read_workloads

if TYPE_CHECKING:
    import pandas as pd


def tune(
    workload: Source,
    *,
    trials: int = TRIALS,
    budget: float | str | None = None,
    retune: bool = False,
    sampler: str = DEFAULT_SAMPLER,
    family: str | None = None,
    replay: bool = False,
    gpus: str | Sequence[int] | None = None,
    storage: str | None = None,
    progress: bool = True,
) -> "pd.DataFrame":
    """Tunes a workload's problems under the options in force, and stores the winners. It gives one row a problem.

    `workload` is a recording, an `"MxNxK"`, a suite's name, a file, or a list of these. `budget` is in seconds, or
    text such as `"10m"`. The other arguments are the flags of `tilewright tune`.
    """
    import pandas as pd

    session = session_of(trials, budget, retune, sampler, family, replay, gpus, storage)
    rows = [row(*pair) for pair in session.run(read_workloads(workload), progress)]
    if progress and rows:
        remark(summary(rows))
    return pd.DataFrame(rows, columns=COLUMNS)

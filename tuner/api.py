"""`tuner.tune`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.tuner.tables import remark
from tilewright.tuner.tuning.arguments import campaign_of
from tilewright.tuner.tuning.effort import USUAL_EFFORT
from tilewright.tuner.tuning.summary import COLUMNS, summary
from tilewright.tuner.workloads.reading import Source, read_workloads

if TYPE_CHECKING:
    import pandas as pd


def tune(
    workload: Source,
    *,
    trials: int = USUAL_EFFORT.trials,
    budget: float | str | None = None,
    retune: bool = False,
    sampler: str = USUAL_EFFORT.sampler,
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

    campaign = campaign_of(trials, budget, retune, sampler, family, replay, gpus, storage)
    results = campaign.run(read_workloads(workload), progress)
    if progress and results:
        remark(summary(results))
    return pd.DataFrame([result.row() for result in results], columns=COLUMNS)

"""What to tune: the problems of a shape, a built-in suite, a user's file or a recorded run."""

from tilewright.tuner.workloads.entry import Entry
from tilewright.tuner.workloads.reading import read_workloads
from tilewright.tuner.workloads.settings import ReadSettings
from tilewright.tuner.workloads.workload import Workload

__all__ = ["Entry", "ReadSettings", "Workload", "read_workloads"]

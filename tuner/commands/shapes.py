"""`tilewright shapes`: the problems that a workload holds."""

from tilewright.tuner.tables import Format, FormatOption, print_table
from tilewright.tuner.workloads import Workload
from tilewright.tuner.workloads.arguments import takes_workload
from tilewright.tuner.workloads.rows import RARE_COLUMNS, USUAL_COLUMNS, row_of_entry


@takes_workload
def shapes(workload: Workload, style: FormatOption = Format.TABLE) -> None:
    """List a workload's problems. As CSV or JSON, the list is itself a workload."""
    rows = [row_of_entry(entry) for entry in workload]
    used = {name for row in rows for name, value in row.items() if value != ""}
    print_table(rows, style, columns=[name for name in (*USUAL_COLUMNS, *RARE_COLUMNS) if name in used])

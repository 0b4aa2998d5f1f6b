"""What can go wrong while measuring. Each costs a trial or a problem, never the run."""

from tilewright.kernels.errors import TilewrightError


class MeasurementError(TilewrightError, RuntimeError):
    """A candidate or a problem could not be measured."""


class WrongResultError(MeasurementError):
    """A kernel's output is not what the reference allows."""


class CrashError(MeasurementError):
    """A kernel trapped or hung, and took its process along."""


def one_line(error: BaseException) -> str:
    """Enough of any error to tell it from the others in a table."""
    text = str(error).strip().partition("\n")[0][:300]
    return text if isinstance(error, TilewrightError) else f"{type(error).__name__}: {text}"

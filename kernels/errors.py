"""Every error that Tilewright raises on purpose. Each also derives from the built-in that a caller would expect."""


class TilewrightError(Exception):
    """The base of all of Tilewright's errors."""


class ArgumentError(TilewrightError, ValueError):
    """An argument, option or file holds a value that cannot be used."""


class ArgumentTypeError(TilewrightError, TypeError):
    """An argument has the wrong type or dtype."""


class ShapeError(ArgumentError):
    """The operands' shapes do not fit together."""


class DeviceError(ArgumentError):
    """The operands are not on one device."""


class ConfigError(ArgumentError):
    """A config is malformed, or illegal for its problem."""


class UnsupportedError(ArgumentError):
    """No generated kernel takes this problem, and falling back is not allowed."""


class StoreError(ArgumentError):
    """A stored file cannot be read or written."""


class EpilogueTypeError(ArgumentTypeError):
    """An epilogue uses a value in a way that cannot be compiled."""


class EpilogueValueError(ArgumentError):
    """An epilogue names a value that does not exist."""


class SetupError(TilewrightError, RuntimeError):
    """The CUDA driver, a GPU or NVRTC is missing."""


class CompileError(TilewrightError, RuntimeError):
    """A kernel did not compile."""


class RejectedError(CompileError):
    """A kernel compiled, but it spills or ptxas serialised it."""


class NotCompiledError(CompileError):
    """A cubin is not in the cache, and compiling is not allowed."""


class DriverError(TilewrightError, RuntimeError):
    """The CUDA driver refused a call."""

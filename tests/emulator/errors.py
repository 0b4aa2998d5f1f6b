class EmulationError(AssertionError):
    """A kernel broke a rule of the hardware, or used something that the emulator lacks.

    It is not one of the package's errors, so that no fallback hides it.
    """

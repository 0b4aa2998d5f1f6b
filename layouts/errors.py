"""What the algebra raises when it has no lawful answer."""


class LayoutError(ValueError):
    """A value is malformed, or an operation has no result that obeys its law."""


class ModeError(LayoutError, IndexError):
    """A layout was asked for a mode that it does not have."""

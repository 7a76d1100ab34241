"""xkern's own exceptions and warnings."""


class BackendError(RuntimeError):
    """The backend that was asked for by name cannot run the call."""

    __module__ = "xkern"


class ConvergenceWarning(UserWarning):
    """A solver stopped before it met its tolerance."""

    __module__ = "xkern"

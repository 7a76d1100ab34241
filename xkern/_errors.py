"""xkern's own exceptions and warnings."""


class BackendError(RuntimeError):
    """The backend that was asked for by name cannot run the call."""

    __module__ = "xkern"


class ConvergenceWarning(UserWarning):
    """A solver stopped before it met its tolerance."""

    __module__ = "xkern"


class BudgetError(MemoryError):
    """`max_memory` is too small for one tile. Users catch it as a `MemoryError`."""

    def __init__(self, budget: int | None, what: str, least: int) -> None:
        super().__init__(budget, what, least)
        self.budget, self.what, self.least = budget, what, least

    def __str__(self) -> str:
        return (
            f"max_memory is {self.budget} bytes, too little for one tile of {self.what}; "
            f"the least that works is {self.least} bytes"
        )

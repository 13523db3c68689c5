"""Measuring inside someone else's training loop, where a failure of ours must cost a message and never the run."""

from collections.abc import Callable
from typing import Any

from trainer_agent.errors import warn


class Watch:
    """Calls `measure` until it first fails."""

    def __init__(self, what: str, measure: Callable[..., object]) -> None:
        self._what, self._measure, self.failed = what, measure, False

    def __call__(self, *args: Any) -> None:
        if self.failed:
            return
        try:
            self._measure(*args)
        except Exception as error:
            self.failed = True
            warn(f"no longer watching {self._what} ({type(error).__name__}: {error}). Training goes on.")


def is_number(value: Any) -> bool:
    """Frameworks log tables, lists and text among their metrics."""
    return isinstance(value, int | float) or (getattr(value, "ndim", None) == 0 and hasattr(value, "item"))

"""A module for each tracker, whose `Driver` uses it as its own manual says to."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol


class Driver(Protocol):
    # Called as log(row, step=N). The tracker's own function where it has one of that shape.
    log: Callable[..., object]

    def __init__(self, folder: Path) -> None: ...

    def finish(self) -> None:
        """Return once all that was logged can be read."""

    def read(self) -> Iterable[tuple[str, int, float]]:
        """Every point: its name, step and value."""

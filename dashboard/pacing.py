"""Keeps all open tabs together from slowing ingestion, with which they share an interpreter."""

import threading
import time
from typing import Literal

# Redrawing that took a second of CPU earns so many of rest.
REST_PER_SECOND = 10

Work = Literal["page", "lines", "heat maps"]


class Pacer:
    """The tabs queue for their rests, so each kind of work takes a tenth of a core however many of them there are."""

    def __init__(self) -> None:
        self._rested_at: dict[Work, float] = {}
        self._lock = threading.Lock()

    def rest(self, work: Work, cpu_seconds: float) -> float:
        """The time on the monotonic clock until which a tab should leave that work alone."""
        with self._lock:
            self._rested_at[work] = max(self._rested_at.get(work, 0), time.monotonic()) + REST_PER_SECOND * cpu_seconds
            return self._rested_at[work]

"""Collecting what belongs to a step, from every rank and worker, and handing it to the outbox."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from trainer_agent.delivery.tables import Scalars, Values, fetch
from trainer_agent.errors import logger
from trainer_agent.link import Link
from trainer_agent.probe import Observations
from trainer_agent.ranks import Ranks
from trainer_agent.recording import Recorder


class Reporter:
    """`link` is None on every rank but the first."""

    def __init__(self, recorder: Recorder, ranks: Ranks, drain: Callable[[], Observations]) -> None:
        self._recorder, self._ranks, self._drain = recorder, ranks, drain
        self.parts: list[Observations] = []
        self.logged: list[Scalars] = []
        self._ending = threading.Lock()

    def merge(self, parts: Iterable[Observations]) -> None:
        self.parts += filter(None, parts)

    def end_step(self, link: Link | None, step: int, *, together: bool) -> None:
        """Where ranks logged the same name, the lowest rank's values are kept.

        Not `together` when the loop was left early, perhaps by this rank alone, so that no collective is safe.
        """
        with self._ending:
            self.merge([self._drain()])
            parts, logged, self.parts, self.logged = self.parts, self.logged, [], []
            if link and self._ranks.size == 1 and not (parts or self._recorder.forward):
                self.hand_over(link, step, logged)
            else:
                # Here, since a checkpoint holds what the recorder has seen, and trackers expect the trainer's thread.
                own = (parts, fetch(logged))
                shares = self._ranks.gather(own) if together else [own]
                if link:
                    self._record(link, step, shares, whole=together or self._ranks.size == 1)
        if link:
            link.progressed()

    def halt(self, link: Link, step: int) -> None:
        """From another thread: let no further step end, and send what the present one has logged."""
        if self._ending.acquire(timeout=1) and self.logged:
            self.hand_over(link, step, list(self.logged))

    def send(self, link: Link | None, step: int, scalars: Scalars) -> None:
        """Values from outside a step of the loop, with all that was observed since the last ones."""
        # On several ranks, what `optimizer_step` has not gathered is only this rank's share.
        whole = self._ranks.size == 1 or bool(self.parts)
        own = self._drain()
        if self._ranks.size == 1 or not whole:
            self.merge([own])
        parts, logged, self.parts, self.logged = self.parts, [*self.logged, scalars], [], []
        if link:
            self.hand_over(link, step, logged, parts, whole)

    def hand_over(
        self, link: Link, step: int, logged: list[Scalars], parts: Sequence[Observations] = (), whole: bool = True
    ) -> None:
        """The spool's thread makes the record, and waits for the device if it must."""
        now = time.time()
        if not (parts or self._recorder.forward):
            link.outbox.put((step, now, logged))
        elif parts or any(names for names, _ in logged):
            link.outbox.put(partial(self._fetch_record, step, now, logged, parts, whole))

    def _fetch_record(
        self, step: int, now: float, logged: list[Scalars], parts: Sequence[Observations], whole: bool
    ) -> dict[str, Any]:
        return self._recorder.record(step, now, parts, fetch(logged), whole=whole)

    def _record(self, link: Link, step: int, shares: list[tuple[list[Observations], Values]], *, whole: bool) -> None:
        parts = [part for share, _ in shares for part in share]
        values = {name: series for _, share in reversed(shares) for name, series in share.items()}
        try:
            link.outbox.put(self._recorder.record(step, time.time(), parts, values, whole=whole))
        except Exception:  # Failing to describe a step must not end the run.
            logger.exception("steadyrun: step %d is not recorded", step)

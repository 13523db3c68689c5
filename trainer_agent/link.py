"""Rank 0's line to the collector: attempts and records go out; commands and verdicts come back."""

import re
import secrets
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Literal

from trainer_agent.delivery.client import Client
from trainer_agent.delivery.outbox import Outbox
from trainer_agent.errors import warn
from trainer_agent.protocol import (
    ID_PATTERN,
    MAX_NAME_LENGTH,
    MAX_SERIES,
    NAME_PATTERN,
    CommandRecord,
    EndState,
    Heartbeat,
    NoticeRecord,
    Order,
    Origin,
    Reply,
    SetupRecord,
    StateRecord,
    Verdict,
)

STACK_AFTER_SECONDS = 20
TEXT_LIMIT = 10_000


def new_id() -> str:
    # Not from `random`, whose state belongs to the trainer.
    return secrets.token_hex(6)


def check_identity(name: str, run_id: str | None) -> None:
    if not (isinstance(name, str) and re.fullmatch(NAME_PATTERN, name) and len(name) <= MAX_NAME_LENGTH):
        raise ValueError(f"a run's name is one line of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.80}")
    if run_id is not None and not (isinstance(run_id, str) and re.fullmatch(ID_PATTERN, run_id)):
        raise ValueError(f"run_id is a letter or digit, then up to 63 of those or of '._-', not {run_id!r:.80}")


class Link:
    def __init__(self, client: Client, run_id: str, run_name: str) -> None:
        self.run_id, self.run_name = run_id, run_name
        self.attempt_id: str | None = None
        self.verdicts: dict[str, Verdict] = {}
        self.fenced = False
        self.paused = False
        self.phase: str | None = None
        self._orders: deque[Order] = deque()
        self._ordered = threading.Event()
        self._seen: set[str] = set()
        self._alerts: dict[str, str] = {}
        # The last step of each row of names that was logged outside a loop.
        self._logged: dict[tuple[str, ...], int] = {}
        self._furthest = -1
        self.progressed()
        self.outbox = Outbox(client, run_id, self)
        self._started_at = self.outbox.began
        # A checkpoint folder knows when the run's last attempt began, on whichever machine.
        self.stamp: Callable[[float], float] = float

    def begin(
        self,
        setup: SetupRecord,
        branch_step: int | None,
        parent_id: str | None = None,
        checkpoint_id: str | None = None,
        command_id: str | None = None,
    ) -> None:
        """Start an attempt that inherits the steps up to `branch_step`."""
        # The collector orders attempts by this, so it never goes back, whatever the clock does.
        self._started_at = self.stamp(max(time.time(), self._started_at + 1e-3))
        follows = self.attempt_id
        self.attempt_id, self._logged, self._furthest = new_id(), {}, branch_step or 0
        origin = Origin(
            run_id=self.run_id,
            run_name=self.run_name,
            attempt_id=self.attempt_id,
            started_at=self._started_at,
            branch_step=branch_step,
            parent_id=parent_id,
            checkpoint_id=checkpoint_id,
            command_id=command_id,
            follows=follows,
        )
        self.outbox.put(origin)
        self.outbox.put(setup)
        self.progressed()

    def begin_or_update(self, setup: SetupRecord, branch_step: int) -> None:
        """Carry on in this attempt, unless it has none yet or has logged steps that are about to be run again."""
        if self.attempt_id and self._furthest <= max(branch_step, 0):
            self.outbox.put(setup)
        else:
            self.begin(setup, branch_step)

    def admit(self, setup: SetupRecord, step: int, names: tuple[str, ...]) -> None:
        """Make sure of an attempt for values that are logged outside a loop.

        A series that goes back means that the trainer did, which starts a new attempt. A series that only lags behind
        the others, such as an evaluation that finishes late, does not.
        """
        if self.attempt_id is None or (step < self._furthest and self._went_back(step, set(names))):
            self.begin(setup, step - 1)
        self._logged[names] = step
        if len(self._logged) > 2 * MAX_SERIES:
            rows = sorted(self._logged.items(), key=itemgetter(1))
            self._logged = {(name,): last for row, last in rows for name in row}
        if step > self._furthest:
            self._furthest = step
        self.progressed()

    def _went_back(self, step: int, names: set[str]) -> bool:
        return any(last > step and not names.isdisjoint(row) for row, last in self._logged.items())

    def send_state(self, state: Literal["running", "paused"] | EndState, detail: str = "") -> None:
        self.outbox.put(StateRecord(state=state, detail=_text(detail)))

    def close(self, state: EndState, detail: str) -> None:
        if self.attempt_id:
            self.send_state(state, detail)
        self.outbox.close()

    @contextmanager
    def doing(self, phase: str) -> Iterator[None]:
        """Name what the trainer is doing, in case it stalls there."""
        outer, self.phase = self.phase, " ".join(phase.split())[:MAX_NAME_LENGTH] or None
        try:
            yield
        finally:
            self.phase = outer

    def progressed(self) -> None:
        self._progress_at, self._trainer_thread = time.monotonic(), threading.get_ident()

    def next_order(self, wait: float = 0) -> Order | None:
        if wait and not self._orders:
            self._ordered.wait(wait)
            self._ordered.clear()
        while self._orders and not self.fenced:
            order = self._orders.popleft()
            if order.attempt_id == self.attempt_id:
                return order
            self.report(order, failure="Refused: it was meant for an earlier attempt.")
        return None

    def report(self, order: Order, failure: str | None = None) -> None:
        detail = _text(failure or "")
        self.outbox.put(CommandRecord(id=order.id, outcome="failed" if failure else "applied", detail=detail))

    def checkpoint_notice(self, step: int, message: str) -> None:
        """Tell both the person at the terminal and the one at the dashboard."""
        warn(message)
        if self.attempt_id:
            self.outbox.put(NoticeRecord(kind="checkpoint", step=step, message=_text(message)))

    def heartbeat(self) -> Heartbeat | None:
        if self.paused:
            return None
        idle, stack = time.monotonic() - self._progress_at, None
        if idle > STACK_AFTER_SECONDS and (frame := sys._current_frames().get(self._trainer_thread)):
            stack = "".join(traceback.format_stack(frame))[-TEXT_LIMIT:]
        return Heartbeat(idle_seconds=idle, phase=self.phase, stack=stack)

    def receive(self, reply: Reply) -> None:
        if reply.fenced and not self.fenced:
            self.fenced = True
            warn(f"another trainer has taken over run {self.run_id}; this one saves no more and gets no commands")
        if reply.verdicts:
            self.verdicts = reply.verdicts
        for key, line in reply.alerts.items():
            if key not in self._alerts:
                warn(line)
        self._alerts = reply.alerts
        # An order is repeated until its outcome arrives, and runs once.
        for order in reply.orders:
            if order.id not in self._seen:
                self._seen.add(order.id)
                self._orders.append(order)
                self._ordered.set()


def _text(message: str) -> str:
    return message[:TEXT_LIMIT].replace("\0", "")

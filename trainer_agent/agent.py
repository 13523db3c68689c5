"""The object that a training loop talks to."""

import atexit
import math
import operator
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from trainer_agent import termination
from trainer_agent.delivery.client import Client
from trainer_agent.delivery.tables import Scalars
from trainer_agent.describe import describe_config, describe_environment
from trainer_agent.errors import SteadyrunError
from trainer_agent.link import Link, check_identity, new_id
from trainer_agent.probe import Observations, Probe, StepResult
from trainer_agent.protocol import MAX_STEP, PHASE_SECONDS, EndState, OnCritical, SetupRecord, Signal
from trainer_agent.ranks import RankError, Ranks
from trainer_agent.recording import Recorder
from trainer_agent.recovery.checkpoints import Checkpoints, Keeper
from trainer_agent.recovery.data import END, DataCursor
from trainer_agent.recovery.hooks import Snapshots, make_hooks
from trainer_agent.recovery.ledger import Ledger
from trainer_agent.recovery.steering import Rollback, Steering
from trainer_agent.reporting import Reporter

STEP_SECONDS = Signal.STEP_SECONDS.value


class Agent(Probe):
    """Reports a run to the collector and carries out its commands. See docs/agent.md.

    Under torchrun every rank builds one. Pass `distributed=False` to use it on a single rank instead.
    """

    def __init__(
        self,
        name: str,
        *,
        model: Any = None,
        config: Any = None,
        url: str | None = None,
        token: str | None = None,
        run_id: str | None = None,
        group: Any = None,
        on_critical: OnCritical | None = None,
        max_rollbacks: int = 3,
        wait_for_verdict: bool = False,
        on_pause: Callable[[bool], object] | None = None,
        rules: Mapping[str, Any] | None = None,
        forward: Callable[[int, dict[str, float]], object] | None = None,
        distributed: bool = True,
    ) -> None:
        super().__init__(model, group=group)
        check_identity(name, run_id)
        self.name, self._chosen_id, self._on_critical = name, run_id, on_critical
        self._wait_for_verdict = wait_for_verdict
        self._client = Client(url, token)
        self._ranks = Ranks(distributed)
        self.run_id: str = self._ranks.broadcast(run_id or new_id())
        self._steering = Steering(self._ranks, on_pause)
        self._steering.setup = SetupRecord(
            config=describe_config(config),
            environment=describe_environment(),
            on_critical=on_critical or "alert",
            max_rollbacks=max_rollbacks,
            rule_overrides=dict(rules or {}),
        )
        self._recorder, self._cursor = Recorder(forward), DataCursor()
        self._reporter = Reporter(self._recorder, self._ranks, self.drain)
        # Logged between `checkpoints` and the loop, when it is not yet known where the run continues.
        self._early: list[tuple[int, Scalars]] = []
        self._started = self._in_step = self._closed = self._refused = False
        self._last_total = self._epochs = self._last_logged = 0
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)

    @property
    def step(self) -> int:
        """The step in progress; between steps, the last one finished or restored."""
        return self._steering.step

    @property
    def rollbacks(self) -> list[Rollback]:
        """The rollbacks that this process has carried out."""
        return list(self._steering.rollbacks)

    @property
    def stopped(self) -> bool:
        """Whether a stop command ended the loop."""
        return self._steering.stopped

    def checkpoints(
        self,
        folder: str | os.PathLike[str],
        every: int = 10,
        *,
        state: Mapping[str, Any] | None = None,
        save: Callable[[Path], object] | None = None,
        load: Callable[[Path], object] | None = None,
        finite: Callable[[], bool] | None = None,
        memory_gb: float | None = None,
        snapshots: Snapshots | None = None,
    ) -> None:
        """Save at the start and every so many steps. If `folder` holds a run, the loop continues that run.

        Give `state`, or `save` and `load`. A `save` that goes on in the background returns a Future.
        With `state`, recent checkpoints also stay in host memory: up to `memory_gb` a rank, or none with 0.
        """
        steering = self._steering
        if self._started or steering.checkpoints:
            raise SteadyrunError("call checkpoints() once, before the loop")
        if operator.index(every) < 1:
            raise ValueError(f"every must be 1 or more, not {every}")
        hooks, implied = make_hooks(state, save, load, finite, self.model, self._ranks.size > 1, memory_gb, snapshots)
        path = Path(folder).expanduser().absolute()
        keepers: list[Keeper] = []
        try:
            self.run_id = self._ranks.lead(lambda: self._open_folder(path, keepers))
        except RankError as error:
            self._refused = True
            raise SteadyrunError(f"cannot use {path} for checkpoints ({error})") from error
        self._refused = False
        if implied:
            steering.kit.imply(implied.optimizers, implied.generators)
        own_state: dict[str, Any] = {"recorder": self._recorder, "cursor": self._cursor, "remedies": steering.kit}
        steering.checkpoints = Checkpoints(path, hooks, own_state, self._ranks, next(iter(keepers), None))
        steering.every = every

    def remedies(
        self,
        *,
        resync: Callable[[], object] | None = None,
        skip_data: Callable[[int], object] | None = None,
        reseed: Callable[[int], object] | None = None,
        scale_lr: Callable[[float], object] | None = None,
        cap_lr: Callable[[float], object] | None = None,
    ) -> None:
        """Register what a rollback may change. They run after the load; `resync` runs after every load.

        The others get only what the loaded checkpoint does not hold yet, so save whatever they change.
        """
        self._steering.kit.register(resync=resync, skip_data=skip_data, reseed=reseed, scale_lr=scale_lr, cap_lr=cap_lr)
        if self._started and (link := self._link()):
            link.outbox.put(self._update_setup())

    def steps(self, total: int, *, start: int = 1) -> Iterator[int]:
        """Count up to `total`: waiting while paused, going back on a rollback and ending early on a stop."""
        if 0 < operator.index(total) <= min(self._last_total, self.step):
            raise ValueError(f"this run has already done {self._last_total} steps; steps() takes the run's total")
        self._last_total = total
        for step, _ in self._loop(total, start, lambda: None):
            yield step

    def batches(self, loader: Iterable[Any], steps: int | None = None, *, epochs: int | None = None) -> Iterator[Any]:
        """Like `steps`, giving (step, batch) from a data position that rewinds and skips.

        One pass over the loader, or `epochs` passes, or as many as it takes to reach step number `steps`.
        """
        if self._steering.checkpoints and isinstance(loader, Iterator):
            raise TypeError("a rollback cannot rewind an iterator; give batches() the loader or list that it reads")
        self._steering.kit.cursor = self._cursor
        self._cursor.meet(loader)
        self._cursor.reach(self._epochs)
        self._epochs += 1 if epochs is None else epochs
        end_epoch = math.inf if steps is not None and epochs is None else self._epochs
        return self._loop(steps, 1, lambda: self._cursor.next(loader, end_epoch))

    def log(self, scalars: Mapping[str, Any], *, step: int | None = None) -> None:
        """Record numbers or one-element tensors. A name that is logged twice in a step keeps both values."""
        if self._closed:
            raise SteadyrunError("this agent is closed")
        if step is None and not self._started:
            raise ValueError("outside steps() and batches(), log() needs step=")
        present = self._steering.step
        step = present if step is None else operator.index(step)
        if not 0 <= step <= (present if self._in_step else MAX_STEP):
            raise ValueError(f"cannot log for step {step}: steps start at 0, and the loop is at step {present}")
        logged = self._recorder.accept(scalars)
        if self._in_step and step == present:
            self._reporter.logged.append(logged)
        elif self._steering.checkpoints and not self._started and all(step == early for early, _ in self._early):
            self._early.append((step, logged))
        else:
            if self._early:
                self._send_early()
            self._send(step, logged)

    def optimizer_step(
        self, optimizer: Any, *, max_norm: float | None = None, clip_value: float | None = None, scaler: Any = None
    ) -> StepResult:
        self.learning_rate_scale = self._steering.kit.scale.factor_for(optimizer)
        result = super().optimizer_step(optimizer, max_norm=max_norm, clip_value=clip_value, scaler=scaler)
        if not self._in_step and self._ranks.size > 1:
            # With no step boundary, this is the only place where the ranks meet.
            self.merge(self._ranks.gather(self.drain()))
        return result

    def merge(self, drained: Observations | Iterable[Observations]) -> None:
        """Add what workers' probes drained to the present step."""
        self._reporter.merge([drained] if isinstance(drained, Observations) else drained)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a part of the step, and name it if the run stalls there."""
        began = time.perf_counter()
        try:
            with self._steering.doing(name):
                yield
        finally:
            self._reporter.logged.append(self._recorder.accept({PHASE_SECONDS + name: time.perf_counter() - began}))

    def flush(self, timeout: float = 5) -> bool:
        """Wait until the collector has what was sent so far. False if it is away or stops answering for `timeout`."""
        link = self._steering.link
        return link is None or link.outbox.flush(timeout)

    def close(self, state: EndState = "finished", detail: str = "") -> None:
        """Finish pending saves and deliver what is left. What cannot be delivered waits on disk."""
        if self._closed or os.getpid() != self._pid:
            return
        termination.give_way()
        atexit.unregister(self._close_at_exit)
        if self._refused and not (self._started or self._steering.link):
            # The run may be another trainer's, which a last word from this one would fence.
            self._closed = True
            return
        self._end_step(together=False)
        if (link := self._link()) and not link.attempt_id:
            # Nothing was trained, so whatever history the run has stays current.
            link.begin(self._steering.setup, None)
        self._send_early()
        self._send(max(self.step, self._last_logged), ((), ()))
        self._closed = True
        self._steering.close("stopped" if self.stopped and state == "finished" else state, detail)
        termination.forget(self._terminated)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        elif isinstance(error, KeyboardInterrupt):
            self.close("stopped", "Interrupted from the keyboard.")
        else:
            self.close("failed", f"{type(error).__name__}: {error}")

    def _close_at_exit(self) -> None:
        if self._steering.link:
            self.__exit__(None, getattr(sys, "last_value", None), None)

    def _terminated(self) -> None:
        """On a thread of its own, when a SIGTERM that nobody handles is about to end the process."""
        link = self._steering.link
        if link and link.attempt_id:
            self._reporter.halt(link, max(self.step, self._last_logged))
            link.send_state("stopped", "Ended by SIGTERM.")
            link.outbox.flush(retry=False)

    def _link(self) -> Link | None:
        """Opened late, since a checkpoint folder may say which run this is."""
        if self._steering.link is None and self._ranks.rank == 0:
            self._steering.link = Link(self._client, self.run_id, self.name)
            termination.watch(self._terminated)
        return self._steering.link

    def _open_folder(self, path: Path, keepers: list[Keeper]) -> str:
        ledger = Ledger(path, self.run_id)
        found = ledger.contents.run_id
        if self._chosen_id not in (None, found):
            ledger.close()
            raise SteadyrunError(f"it belongs to run {found}, not to {self._chosen_id}")
        if self._steering.link and found != self.run_id:
            self._steering.link.close("finished", f"Continued as run {found}.")
            self._steering.link = None
        self.run_id = found
        link = self._link()
        assert link is not None
        keepers.append(Keeper(ledger, link))
        return found

    def _update_setup(self, **fields: Any) -> SetupRecord:
        steering = self._steering
        restorable = steering.checkpoints is not None
        fields |= {"steerable": True, "restorable": restorable, "remedies": steering.kit.available()}
        fields["on_critical"] = self._on_critical or ("recover" if restorable else "alert")
        steering.setup = steering.setup.model_copy(update=fields)
        return steering.setup

    def _loop(self, total: int | None, start: int, next_item: Callable[[], Any]) -> Iterator[tuple[int, Any]]:
        if self._closed or self._in_step:
            raise SteadyrunError("this agent is closed, or is already inside a loop")
        if operator.index(start) < 1:
            raise ValueError(f"start must be 1 or more, not {start}")
        steering, link = self._steering, self._link()
        setup = self._update_setup(total_steps=total)
        if not self._started:
            steering.start(start - 1)
            self._started = True
            self._send_early()
        elif link:
            link.outbox.put(setup)
        while not steering.stopped:
            began = time.perf_counter()
            item = next_item() if total is None or steering.step < total else END
            if item is END:
                # The last steps get their verdict too, so a run does not end on a blow-up.
                if steering.boundary(wait=True):
                    continue
                return
            steering.step += 1
            self._in_step = True
            try:
                yield steering.step, item
            except GeneratorExit:
                self._end_step(together=False)
                raise
            if self._closed:
                return
            if not any(STEP_SECONDS in names for names, _ in self._reporter.logged):
                self._reporter.logged.append(((STEP_SECONDS,), (time.perf_counter() - began,)))
            self._end_step(together=True)
            steering.boundary(wait=self._wait_for_verdict)

    def _end_step(self, *, together: bool) -> None:
        if self._in_step:
            self._in_step = False
            self._reporter.end_step(self._steering.link, self.step, together=together)

    def _send_early(self) -> None:
        early, self._early = self._early, []
        for step, logged in early:
            self._send(step, logged)

    def _send(self, step: int, logged: Scalars) -> None:
        link, reporter, self._last_logged = self._steering.link or self._link(), self._reporter, step
        if link and not self._started:
            link.admit(self._steering.setup, step, logged[0])
        if not self._in_step and (self._pending or reporter.parts or reporter.logged):
            reporter.send(link, step, logged)
        elif link:
            reporter.hand_over(link, step, [logged])

"""What happens between steps: restarts, saves and the collector's commands, on all ranks at the same boundary."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from trainer_agent.errors import RecoveryError, logger, warn
from trainer_agent.link import Link
from trainer_agent.protocol import CheckpointGoneRecord, CheckpointRecord, EndState, Order, Remedies, SetupRecord
from trainer_agent.ranks import RankError, Ranks
from trainer_agent.recovery.checkpoints import Checkpoints
from trainer_agent.recovery.manifest import UnreadableError
from trainer_agent.recovery.pauses import Hold
from trainer_agent.recovery.remedies import RemedyKit

# While paused, the ranks meet this often, so no collective waits long enough to time out.
PAUSE_POLL_SECONDS = 0.2
VERDICT_PATIENCE_SECONDS = 30


@dataclass(frozen=True)
class Rollback:
    from_step: int
    to_step: int
    remedies: Remedies
    reason: str


class Steering:
    def __init__(self, ranks: Ranks, on_pause: Callable[[bool], object] | None) -> None:
        self._ranks, self._on_pause = ranks, on_pause
        self.step = 0
        self.link: Link | None = None  # On rank 0.
        self.checkpoints: Checkpoints | None = None
        self.every = 0
        self.kit = RemedyKit()
        self.setup = SetupRecord()
        self.rollbacks: list[Rollback] = []
        self.stopped = self._paused = False
        self._saved_step = 0
        # On rank 0.
        self._hold: Hold | None = None
        self._inherited: Order | None = None

    def start(self, step: int) -> None:
        """Continue the folder's run if it has one; otherwise begin after `step`."""
        self.step = self._saved_step = step
        if self.link and self.checkpoints:
            self.link.stamp = self.checkpoints.keeper.ledger.stamp
        if self.checkpoints and self._restart(self.checkpoints):
            if pause := self._ranks.broadcast(self._inherited):
                self._obey(pause)
                self.boundary(wait=False)
            return
        if self.link:
            # Step 0 belongs to this attempt, unless it has been logged already.
            self.link.begin_or_update(self.setup, step or -1)
        if self.checkpoints:
            self.checkpoints.save(step, "start")

    def boundary(self, *, wait: bool) -> bool:
        """Carry out the commands that have come, and say whether one was a rollback."""
        rollbacks = len(self.rollbacks)
        if wait:
            if self.checkpoints:
                self.checkpoints.wait()
            if self.link:
                self.link.outbox.flush(VERDICT_PATIENCE_SECONDS, retry=False)
        while not self.stopped and ((order := self._ranks.broadcast(self._next_order())) or self._paused):
            if order:
                self._obey(order)
            elif self.checkpoints:
                # A restart while the collector is away must know what the pause's incident has tainted.
                self.checkpoints.tidy()
        if self.checkpoints:
            if self.step != self._saved_step and (self.stopped or self.step % self.every == 0):
                self._saved_step = self.step
                with self.doing("saving a checkpoint"):
                    self.checkpoints.save(self.step, "periodic")
            self.checkpoints.tidy()
        if self.link:
            self.link.progressed()
        return len(self.rollbacks) > rollbacks

    def doing(self, phase: str) -> AbstractContextManager[None]:
        return self.link.doing(phase) if self.link else nullcontext()

    def close(self, state: EndState, detail: str) -> None:
        self.kit.scale.remove()
        if self._hold:
            self._hold.close()
        if state == "stopped":
            self._note_pause(None)
        if self.checkpoints:
            self.checkpoints.close()
        if self.link:
            self.link.close(state, detail)

    def _next_order(self) -> Order | None:
        if self.link is None:
            return None
        if self._paused and self.link.fenced:
            return Order(id="fenced", attempt_id="fenced", action="stop", reason="another trainer has the run")
        if self._hold and (order := self._hold.next_order(self.step)):
            return order
        return self.link.next_order(PAUSE_POLL_SECONDS if self._paused else 0)

    def _obey(self, order: Order) -> None:
        if self.link:
            warn(f"{order.action} after step {self.step}: {order.reason}")
        if order.action == "rollback":
            with self.doing("rolling back"):
                self._roll_back(order)
            return
        self.stopped = order.action == "stop"
        self._set_paused(order.action == "pause", order.reason)
        self._note_pause(order if self._paused else None)
        if self.link:
            self.link.report(order)

    def _note_pause(self, order: Order | None) -> None:
        if self.link and self.checkpoints:
            self.checkpoints.keeper.ledger.note_pause(order)

    def _set_paused(self, paused: bool, reason: str) -> None:
        if paused == self._paused:
            return
        self._paused = paused
        if self._on_pause:
            try:
                self._on_pause(paused)
            except Exception:
                logger.exception("steadyrun: on_pause failed")
        if self.link:
            if self._hold:
                self._hold.close()
            self._hold = Hold(self.link) if paused else None
            self.link.progressed()
            self.link.paused = paused
            self.link.send_state("paused" if paused else "running", reason if paused else "")

    def _roll_back(self, order: Order) -> None:
        checkpoints, from_step = self.checkpoints, self.step
        record = checkpoints and self._ranks.lead(lambda: self._find(checkpoints, order.checkpoint_id))
        try:
            intact = checkpoints and record and checkpoints.intact(record)
        except UnreadableError as error:
            self._put_off(order, f"The {error}. Nothing was changed.")
            return
        if not (checkpoints and record and intact):
            if self.link:
                if order.checkpoint_id:
                    self.link.outbox.put(CheckpointGoneRecord(id=order.checkpoint_id, reason="damaged"))
                self.link.report(order, failure="The checkpoint is missing or damaged. Nothing was changed.")
            return
        self._set_paused(False, "")
        checkpoints.save(from_step, "postmortem")
        try:
            self._restore(checkpoints, record, order.remedies, order.id)
        except RecoveryError as error:
            if self.link:
                self.link.report(order, failure=str(error))
            raise
        self._note_pause(None)
        self.rollbacks.append(Rollback(from_step, record.step, order.remedies, order.reason))
        if self.link:
            self.link.begin(self.setup, record.step, record.attempt_id, record.id, order.id)
            self.link.report(order)
            warn(f"restored step {record.step}; {order.remedies.describe()}")

    def _put_off(self, rollback: Order, problem: str) -> None:
        """The rules would ask again at every step. They do so once a person has mended the disk and resumed."""
        if rollback.automatic and not self._paused:
            self._set_paused(True, problem)
            self._note_pause(rollback.model_copy(update={"reason": problem}))
        if self.link:
            warn(problem)
            self.link.report(rollback, failure=problem)

    @staticmethod
    def _find(checkpoints: Checkpoints, name: str | None) -> CheckpointRecord | None:
        records = (entry.record for entry in checkpoints.keeper.ledger.entries())
        return next((record for record in records if record.id == name and record.restorable), None)

    def _restore(
        self, checkpoints: Checkpoints, record: CheckpointRecord, remedies: Remedies, command_id: str | None = None
    ) -> None:
        try:
            history = self._ranks.lead(lambda: checkpoints.keeper.ledger.go_back(record.id, remedies, command_id))
            self._ranks.together(lambda: checkpoints.load(record))
            self.step = self._saved_step = record.step
            self._ranks.together(lambda: self.kit.apply(history))
        except RankError as error:
            raise RecoveryError(f"restoring {record.id} failed, so training cannot go on ({error})") from error

    def _restart(self, checkpoints: Checkpoints) -> bool:
        candidates = self._ranks.lead(lambda: self._restart_candidates(checkpoints))
        if candidates is None:
            return False
        record = self._first_intact(checkpoints, candidates)
        self._restore(checkpoints, record, Remedies())
        if self.link:
            ledger = checkpoints.keeper.ledger
            self.link.begin(self.setup, record.step, record.attempt_id, record.id, ledger.command_for(record.id))
            # The last trainer may have been killed before it reported these.
            for entry in ledger.entries():
                self.link.outbox.put(entry.record)
            for name in ledger.contents.damaged:
                self.link.outbox.put(CheckpointGoneRecord(id=name, reason="damaged"))
            warn(f"continuing run {self.link.run_id} from step {record.step}")
        return True

    def _first_intact(self, checkpoints: Checkpoints, candidates: list[CheckpointRecord]) -> CheckpointRecord:
        problem = "the checkpoint folder holds nothing healthy and intact to continue from"
        for record in candidates:
            try:
                if checkpoints.intact(record):
                    return record
            except UnreadableError as error:
                problem = f"{error}; start again once every rank can read the checkpoint folder"
                if self.link:
                    warn(str(error))
        raise RecoveryError(problem)

    def _restart_candidates(self, checkpoints: Checkpoints) -> list[CheckpointRecord] | None:
        """None when the folder has never held a checkpoint."""
        ledger, link = checkpoints.keeper.ledger, checkpoints.keeper.link
        ledger.clear_partial()
        if not ledger.entries() and not ledger.contents.damaged:
            return None
        verdicts = link.outbox.sender.earlier_verdicts()
        if verdicts is None:
            warn("the collector cannot be asked which checkpoints are healthy; going by what it said last, if anything")
        ledger.note_verdicts(verdicts or {})
        self._inherited = ledger.inherit_pause(guarded=verdicts is not None)
        return ledger.restart_candidates()

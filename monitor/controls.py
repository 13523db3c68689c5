"""Everything that a person can do to a run, through the REST API or the dashboard."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

from monitor import views
from monitor.commands import issue
from monitor.control import policy
from monitor.errors import Conflict, Invalid, NotFound
from monitor.queries import checkpoint_view, command_view, incident_view
from monitor.rules.config import BuiltinRule
from monitor.rules.custom import PREFIX
from monitor.situation import Situation
from monitor.store.database import Database
from monitor.store.runs import ENDED, add_event, find_run, lock_run
from monitor.store.tables import Checkpoint, Command
from trainer_agent.protocol import Action, Remedies


class Controls:
    """`actor` is who asks, for the audit trail. A refusal raises `Refused`, whose text is for that person."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def command(self, run_id: str, action: Action, request: views.CommandRequest, actor: str) -> views.CommandView:
        """A rollback takes a `RollbackRequest`."""
        with self._situation(run_id) as situation:
            command = _repeated(situation, action, request)
            if command is None:
                _check_steerable(situation, request)
                fields: dict[str, Any] = {"idempotency_key": request.idempotency_key}
                if action == "rollback":
                    if any(each.action == "rollback" and not each.applied for each in situation.open_commands):
                        raise Conflict("Another rollback is under way.")
                    plan = _plan(situation, views.RollbackRequest(**dict(request)))
                    target = plan.checkpoint
                    fields |= {
                        "checkpoint_id": target.id,
                        "to_step": target.step,
                        "remedies": plan.remedies.model_dump(),
                    }
                command = issue(situation, action, actor, request.reason or f"Asked for by {actor}.", **fields)
                situation.review()
            return command_view(situation, command)

    def plan_rollback(self, run_id: str, request: views.RollbackRequest) -> views.RollbackPlan:
        """What that rollback would do."""
        with self._database.read() as db:
            situation = Situation(db, find_run(db, run_id))
            _check_steerable(situation, request)
            return _plan(situation, request)

    def pin(self, run_id: str, checkpoint_id: str, pinned: bool, actor: str) -> views.CheckpointView:
        with self._situation(run_id) as situation:
            checkpoint = _checkpoint(situation, checkpoint_id)
            checkpoint.pinned = pinned
            message = f"{'Pinned' if pinned else 'Unpinned'} the checkpoint of step {checkpoint.step}."
            add_event(situation.db, situation.run, "checkpoint", message, actor=actor)
            situation.review()
            return checkpoint_view(situation, checkpoint)

    def acknowledge(self, run_id: str, incident_id: int, actor: str, *, dismiss: bool = False) -> views.IncidentView:
        """Say that someone is on it. To `dismiss` is to call it a false alarm: it then neither acts nor taints."""
        with self._situation(run_id) as situation:
            incident = next((each for each in situation.incidents if each.id == incident_id), None)
            if incident is None:
                raise NotFound(f"This run has no incident {incident_id}.")
            incident.acknowledged_by, incident.dismissed = actor, dismiss
            message = f"{'Dismissed as a false alarm' if dismiss else 'Acknowledged'}: {incident.title}"
            add_event(situation.db, situation.run, "incident_noted", message, actor=actor, incident_id=incident.id)
            situation.review()
            return incident_view(situation, incident)

    def silence(self, run_id: str, request: views.SilenceRequest, actor: str) -> dict[str, float]:
        """For a while, a rule's incidents are still recorded but neither act nor notify."""
        if (
            request.seconds
            and request.rule not in ("*", *get_args(BuiltinRule))
            and not request.rule.startswith(PREFIX)
        ):
            raise Invalid(f"There is no rule {request.rule!r}. Give a built-in rule's name, {PREFIX}NAME, or *.")
        with self._situation(run_id) as situation:
            run, now = situation.run, time.time()
            silences = run.silences | {request.rule: now + request.seconds}
            run.silences = {rule: until for rule, until in silences.items() if until > now}
            what = "all rules" if request.rule == "*" else request.rule
            message = (
                f"Silenced {what} for {request.seconds / 60:g} minutes." if request.seconds else f"Unsilenced {what}."
            )
            add_event(situation.db, run, "rules", message, actor=actor)
            return run.silences

    @contextmanager
    def _situation(self, run_id: str) -> Iterator[Situation]:
        with self._database.write() as db:
            yield Situation(db, lock_run(db, run_id))


def _repeated(situation: Situation, action: Action, request: views.CommandRequest) -> Command | None:
    """The command that this request only repeats: by its key, or as a second click while the first is open."""
    if request.idempotency_key:
        same = next((each for each in situation.commands if each.idempotency_key == request.idempotency_key), None)
        if same and same.action != action:
            raise Conflict(f"That idempotency key was used for a {same.action}.")
        return same
    last = next(reversed(situation.open_commands), None)
    if last is None or last.action != action:
        return None
    wanted = getattr(request, "checkpoint_id", None) or last.checkpoint_id
    return last if wanted == last.checkpoint_id and getattr(request, "remedies", None) is None else None


def _check_steerable(situation: Situation, request: views.CommandRequest) -> None:
    run, number = situation.run, situation.line[-1].attempt.number
    if run.state in ENDED:
        raise Conflict(f"The run has ended ({run.state}).")
    if not run.steerable:
        raise Conflict("The trainer does not use steps() or batches(), so it takes no commands.")
    if request.attempt not in (None, number):
        raise Conflict(f"The command was meant for attempt {request.attempt}, but the run is in attempt {number}.")


def _checkpoint(situation: Situation, checkpoint_id: str) -> Checkpoint:
    checkpoint = situation.db.get(Checkpoint, (situation.run.id, checkpoint_id))
    if checkpoint is None:
        raise NotFound(f"This run has no checkpoint {checkpoint_id!r}.")
    if not checkpoint.keep:
        raise Conflict(f"The checkpoint of step {checkpoint.step} is {checkpoint.gone or 'being deleted'}.")
    return checkpoint


def _plan(situation: Situation, request: views.RollbackRequest) -> views.RollbackPlan:
    run = situation.run
    if not run.restorable:
        raise Conflict("There is no healthy checkpoint: the trainer has not called checkpoints().")
    target = _checkpoint(situation, request.checkpoint_id) if request.checkpoint_id else situation.target()
    if target is None:
        raise Conflict("There is no healthy checkpoint to roll back to.")
    if not target.finite or target.kind == "postmortem":
        raise Conflict(f"The checkpoint of step {target.step} holds a broken state and is never restored.")
    if target.health == "tainted" and not request.force:
        raise Conflict(f"The checkpoint of step {target.step} is tainted by a critical incident; it takes force.")
    return views.RollbackPlan(
        checkpoint=checkpoint_view(situation, target),
        attempt=situation.line[-1].attempt.number,
        from_step=run.step,
        steps_lost=max(0, run.step - target.step),
        remedies=_remedies(situation, request, target),
    )


def _remedies(situation: Situation, request: views.RollbackRequest, target: Checkpoint) -> Remedies:
    run, asked, rates = situation.run, request.remedies, situation.rates(target)
    if asked is None:
        critical = next((each for each in situation.open_incidents if each.severity == "critical"), None)
        asked = policy.choose_remedies(critical, run.remedies, rates) if critical else []
    names = asked.names() if isinstance(asked, Remedies) else asked
    if missing := sorted(set(names) - set(run.remedies)):
        raise Invalid(
            f"The trainer offers no {' or '.join(missing)} remedy. It offers: {', '.join(run.remedies) or 'none'}."
        )
    if isinstance(asked, Remedies):
        return asked
    if "cap_lr" in names and not rates.safe:
        raise Invalid("No learning rate was recorded around that checkpoint, so cap_lr needs an amount.")
    return policy.size_remedies(names, run.step, target.step, rates)

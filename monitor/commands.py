"""The life of a command: issued, delivered, then done or failed."""

import secrets
import time
from typing import Any, Literal

from sqlalchemy.orm import Session

from monitor.situation import Situation
from monitor.store.runs import OPEN_COMMAND, add_event, commands_of
from monitor.store.tables import BY_ALERT, Command, Level, Run
from trainer_agent.protocol import Action, Order, Remedies

POLICY = "steadyrun"


def issue(situation: Situation, action: Action, actor: str, reason: str, **fields: Any) -> Command:
    db, run = situation.db, situation.run
    command = Command(
        id=secrets.token_hex(6),
        run_id=run.id,
        attempt_id=run.attempt_id,
        number=len(situation.commands) + 1,
        action=action,
        actor=actor,
        reason=reason,
        from_step=run.step,
        created_at=time.time(),
        **fields,
    )
    db.add(command)
    db.flush()
    situation.commands.append(command)
    level: Level | None = "failure" if _automatic(actor) else None
    message = f"{_title(command)} requested. {reason}"
    add_event(db, run, "command", message, actor=actor, incident_id=command.incident_id, level=level)
    return command


def deliver(situation: Situation) -> list[Order]:
    """What the trainer has yet to carry out. An order is repeated until its outcome arrives."""
    waiting = [command for command in situation.open_commands if not command.applied]
    for command in waiting:
        if command.state == "pending":
            command.state, command.delivered_at = "delivered", time.time()
            situation.run.revision += 1
    return [
        Order(
            id=command.id,
            attempt_id=command.attempt_id,
            action=command.action,
            reason=command.reason,
            checkpoint_id=command.checkpoint_id,
            remedies=Remedies(**command.remedies),
            automatic=_automatic(command.actor),
        )
        for command in waiting
    ]


def finish(db: Session, run: Run, command: Command, state: Literal["done", "failed"], detail: str = "") -> None:
    command.state, command.detail, command.finished_at = state, detail, time.time()
    rescued = command.action == "rollback" and command.incident_id
    level: Level | None = "failure" if state == "failed" else "success" if rescued else None
    message = f"{_title(command)} {state}. {detail}".strip()
    add_event(db, run, "command", message, incident_id=command.incident_id, level=level)


def fail_open_commands(db: Session, run: Run, why: str, spare: str | None = None) -> None:
    for command in commands_of(db, run.id):
        if command.state in OPEN_COMMAND and command.id != spare:
            finish(db, run, command, "failed", "The run moved on before it was confirmed." if command.applied else why)


def _automatic(actor: str) -> bool:
    return actor == POLICY or actor.endswith(BY_ALERT)


def _title(command: Command) -> str:
    return f"Rollback to step {command.to_step}" if command.action == "rollback" else command.action.capitalize()

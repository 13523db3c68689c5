"""Look-ups and small writes that all the collector's parts share."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from monitor.errors import NotFound
from monitor.store.tables import Attempt, Checkpoint, Command, Event, Incident, Level, Run
from trainer_agent.protocol import MAX_STEP

OPEN_COMMAND = ("pending", "delivered")
ENDED = ("finished", "stopped", "failed")
# A trainer that was heard from so recently is taken to be alive.
ALIVE_SECONDS = 30

# Built once, since that takes longer than running them.
RUN_IDS: Any = bindparam("run_ids", expanding=True)
PARTS: dict[Any, Any] = {
    Attempt: select(Attempt).where(Attempt.run_id.in_(RUN_IDS)).order_by(Attempt.number),
    Incident: select(Incident).where(Incident.run_id.in_(RUN_IDS)).order_by(Incident.id),
    Checkpoint: select(Checkpoint)
    .where(Checkpoint.run_id.in_(RUN_IDS), Checkpoint.gone.is_(None))
    .order_by(Checkpoint.step, Checkpoint.time),
    Command: select(Command).where(Command.run_id.in_(RUN_IDS)).order_by(Command.number),
}


class Stretch(NamedTuple):
    """The part of an attempt that a lineage takes in."""

    attempt: Attempt
    last_step: int


def find_run(db: Session, run_id: str, *, lock: bool = False) -> Run:
    run = db.get(Run, run_id, with_for_update=lock or None) if "\0" not in run_id else None
    if run is None:
        raise NotFound(f"There is no run {run_id!r}.")
    return run


def lock_run(db: Session, run_id: str) -> Run:
    """Holds other collectors off this run until the transaction ends."""
    return find_run(db, run_id, lock=True)


def rows_of[Part: (Attempt, Incident, Checkpoint, Command)](
    db: Session, table: type[Part], run_ids: Sequence[str]
) -> dict[str, list[Part]]:
    rows: dict[str, list[Part]] = {run_id: [] for run_id in run_ids}
    for row in db.scalars(PARTS[table], {"run_ids": run_ids}):
        rows[row.run_id].append(row)
    return rows


def attempts_of(db: Session, run_id: str) -> dict[str, Attempt]:
    return {attempt.id: attempt for attempt in rows_of(db, Attempt, [run_id])[run_id]}


def incidents_of(db: Session, run_id: str) -> list[Incident]:
    return rows_of(db, Incident, [run_id])[run_id]


def present_checkpoints(db: Session, run_id: str) -> list[Checkpoint]:
    return rows_of(db, Checkpoint, [run_id])[run_id]


def commands_of(db: Session, run_id: str) -> list[Command]:
    return rows_of(db, Command, [run_id])[run_id]


def lineage(attempts: Mapping[str, Attempt], attempt_id: str | None, since: int = 0) -> list[Stretch]:
    """The attempt and its ancestors, oldest first, each up to the step where the line left it.

    Those that the line left before step `since` are omitted.
    """
    stretches: dict[str, Stretch] = {}
    last_step = MAX_STEP
    while attempt_id and attempt_id in attempts and attempt_id not in stretches and last_step >= since:
        attempt = attempts[attempt_id]
        stretches[attempt.id] = Stretch(attempt, last_step)
        attempt_id, last_step = attempt.parent_id, min(last_step, attempt.branch_step)
    return list(reversed(stretches.values()))


def on_lineage(stretches: list[Stretch], attempt_id: str, step: int) -> bool:
    return any(attempt.id == attempt_id and step <= last_step for attempt, last_step in stretches)


def add_event(
    db: Session,
    run: Run,
    kind: str,
    message: str,
    *,
    step: int | None = None,
    actor: str | None = None,
    incident_id: int | None = None,
    level: Level | None = None,
) -> None:
    step = run.step if step is None else step
    message = message.replace("\0", "\N{REPLACEMENT CHARACTER}")  # PostgreSQL refuses it.
    about = {"actor": actor, "incident_id": incident_id, "level": level}
    db.add(Event(run_id=run.id, time=time.time(), step=step, kind=kind, message=message, **about))
    run.revision += 1

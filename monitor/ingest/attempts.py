"""Finding or opening the run and the attempt that a batch belongs to."""

import time
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import func, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from monitor.commands import fail_open_commands
from monitor.errors import Invalid
from monitor.ingest.recent import rewind
from monitor.store.runs import ALIVE_SECONDS, ENDED, RUN_IDS, add_event, lock_run
from monitor.store.tables import Attempt, Command, Incident, Run
from trainer_agent.protocol import Batch, Origin

_FREE_RUNS = select(Run).where(Run.id.in_(RUN_IDS)).with_for_update(skip_locked=True)


def lock_free_runs(db: Session, run_ids: Sequence[str]) -> dict[str, Run]:
    """Those that exist and that no other collector is working on."""
    return {run.id: run for run in db.scalars(_FREE_RUNS, {"run_ids": run_ids})}


def lock_or_create_run(db: Session, origin: Origin) -> Run:
    run = db.get(Run, origin.run_id, with_for_update=True)
    if run is None:
        # Another collector may be creating it at this moment.
        with suppress(IntegrityError), db.begin_nested():
            db.add(Run(id=origin.run_id, name=origin.run_name, created_at=time.time(), seen_at=time.time()))
        run = lock_run(db, origin.run_id)
    return run


def find_or_open_attempt(db: Session, run: Run, batch: Batch) -> Attempt:
    attempt = db.get(Attempt, batch.origin.attempt_id) or _open(db, run, batch)
    if attempt.run_id != run.id:
        raise Invalid(f"Attempt {attempt.id} belongs to another run.")
    return attempt


def _open(db: Session, run: Run, batch: Batch) -> Attempt:
    origin = batch.origin
    cause = db.get(Command, origin.command_id) if origin.command_id else None
    # A restart names the last rollback in case a kill cut it short. Only one attempt can have carried it out.
    if cause and (cause.run_id != run.id or cause.applied):
        cause = None
    current = db.get(Attempt, run.attempt_id) if run.attempt_id else None
    takes_over = current is None or _displaces(db, run, current, batch)
    branch_step = (current.step if current else -1) if origin.branch_step is None else origin.branch_step
    attempt = Attempt(
        id=origin.attempt_id,
        run_id=run.id,
        number=1 + (db.scalar(select(func.count()).where(Attempt.run_id == run.id)) or 0),
        parent_id=origin.parent_id or (run.attempt_id if takes_over else None),
        branch_step=branch_step,
        checkpoint_id=origin.checkpoint_id,
        command_id=cause and cause.id,
        started_at=origin.started_at,
        step=branch_step,
    )
    db.add(attempt)
    db.flush()
    if takes_over:
        _take_over(db, run, attempt, origin, cause)
        run.live = batch.live
    return attempt


def _displaces(db: Session, run: Run, current: Attempt, batch: Batch) -> bool:
    """A trainer that has just started wins, whatever its clock says. One that was cut off, or its spool, may be old."""
    origin = batch.origin
    if origin.follows not in (None, current.id) and db.get(Attempt, origin.follows) is not None:
        return False
    held = run.live and run.state not in ENDED and run.seen_at > time.time() - ALIVE_SECONDS
    return origin.started_at >= current.started_at or (batch.live and not (batch.delayed and held))


def _take_over(db: Session, run: Run, attempt: Attempt, origin: Origin, cause: Command | None) -> None:
    if cause:
        # Ranks act at a step boundary, so the run may have gone further since the command was issued.
        cause.applied, cause.from_step = True, run.step
    fail_open_commands(db, run, "Refused: it was meant for an earlier attempt.", spare=attempt.command_id)
    db.execute(update(Incident).where(Incident.run_id == run.id, Incident.status == "open").values(status="abandoned"))
    run.attempt_id, run.name, run.step = attempt.id, origin.run_name, max(0, attempt.branch_step)
    run.state, run.state_detail, run.phase = "running", "", None
    run.recent = rewind(run.recent, attempt.branch_step)
    how = "after a rollback" if cause else "after a restart"
    message = "Started." if attempt.number == 1 else f"Attempt {attempt.number} continues from step {run.step} {how}."
    add_event(db, run, "attempt", message)

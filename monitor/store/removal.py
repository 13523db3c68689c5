"""Deleting runs from the database. Checkpoint folders are the trainer's, and are never touched from here."""

import logging
import time

from sqlalchemy import exists, select

from monitor.errors import Conflict
from monitor.queries import shown_state
from monitor.store.database import Database
from monitor.store.runs import ENDED, lock_run
from monitor.store.tables import Checkpoint, Run

logger = logging.getLogger("steadyrun")


def delete_run(database: Database, run_id: str, actor: str, *, lost: bool = False) -> None:
    with database.write() as db:
        run = lock_run(db, run_id)
        state = shown_state(run)
        if state == "lost" and not lost:
            raise Conflict(
                "The run is lost, but its trainer may only be cut off. If it is gone, add --lost, or ?lost=true."
            )
        if state not in (*ENDED, "lost"):
            raise Conflict(f"The run is {state}. Stop it first.")
        db.delete(run)
    # The run's own audit trail has gone with it.
    logger.warning("Run %s was deleted by %s.", run_id, actor)


def expire_runs(database: Database, days: float) -> list[str]:
    """Delete the runs that have not been heard from for `days`, but for those with a pinned checkpoint."""
    pinned = exists().where(Checkpoint.run_id == Run.id, Checkpoint.pinned)
    old = select(Run).where(Run.seen_at < time.time() - days * 86400, ~pinned)
    with database.read() as db:
        run_ids = db.scalars(old.with_only_columns(Run.id)).all()
    deleted = []
    # One at a time, so that trainers get their turns, and checked again under the run's lock.
    for run_id in run_ids:
        with database.write() as db:
            if run := db.scalar(old.where(Run.id == run_id).with_for_update()):
                db.delete(run)
                deleted.append(run_id)
                logger.warning("Run %s expired.", run_id)
    return deleted

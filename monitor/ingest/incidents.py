"""Keeping the stored incidents in step with the rule engine's."""

import time
from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from monitor import rules
from monitor.store.runs import add_event
from monitor.store.tables import Attempt, Incident, Level, Run

_COLUMNS = ("rule", "severity", "cause", "title", "onset_step", "step", "resolved_step")


def record_events(db: Session, run: Run, attempt: Attempt, events: Iterable[rules.Event]) -> None:
    for event in events:
        found = event.incident
        row = _store(db, run, attempt, found)
        if event.kind == "escalated":
            row.acknowledged_by, row.dismissed = None, False  # That was said of a mere warning.
        if event.kind != "updated":
            resolved = event.kind == "resolved"
            message = f"{'Resolved' if resolved else found.severity.capitalize()}: {found.title}"
            step = found.resolved_step if resolved else found.step
            level: Level = "success" if resolved else "failure" if found.severity == "critical" else "warning"
            add_event(db, run, f"incident_{event.kind}", message, step=step, incident_id=row.id, level=level)


def reconcile(db: Session, run: Run, attempt: Attempt, open_incidents: Iterable[rules.Incident]) -> None:
    """After a rebuild. A new attempt takes over what was open where it branched, and changed rules may drop some."""
    current = {found.key: found for found in open_incidents}
    for row in db.scalars(select(Incident).where(Incident.attempt_id == attempt.id)).all():
        if not current.pop(row.key, None) and row.status == "open":
            row.status, row.resolved_step = "resolved", attempt.step
    for found in current.values():
        inherited = db.scalar(
            select(Incident).where(Incident.attempt_id == attempt.parent_id, Incident.key == found.key)
        )
        row = _store(db, run, attempt, found)
        if inherited:
            row.acknowledged_by, row.dismissed = inherited.acknowledged_by, inherited.dismissed
            # Whoever forced a rollback into a critical incident has decided to live with it.
            row.handled = found.severity == "critical" and attempt.command_id is not None


def _store(db: Session, run: Run, attempt: Attempt, found: rules.Incident) -> Incident:
    row = db.scalar(select(Incident).where(Incident.attempt_id == attempt.id, Incident.key == found.key))
    row = row or Incident(run_id=run.id, attempt_id=attempt.id, key=found.key, opened_at=time.time())
    for name in _COLUMNS:
        setattr(row, name, getattr(found, name))
    row.body = found.model_dump()
    unresolved = "open" if attempt.id == run.attempt_id else "abandoned"
    row.status = unresolved if found.resolved_step is None else "resolved"
    db.add(row)
    db.flush()
    run.revision += 1
    return row

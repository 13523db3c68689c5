"""From the audit trail to people. The queue is in the database, so it outlasts restarts and collectors share it."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

from sqlalchemy import Select, func, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from monitor.alerts.messages import Message, compose
from monitor.alerts.targets import SEND_SECONDS, Target
from monitor.situation import Situation
from monitor.store import tables
from monitor.store.database import Database
from monitor.store.tables import Event, Incident, Notification, Run

logger = logging.getLogger("steadyrun")

POLL_SECONDS = 0.5
# Long enough for an incident and the response to it to share a message.
SETTLE_SECONDS = 2.0
# What is not critical waits this long after the run's last message.
QUIET_SECONDS = 60.0
# How often a silenced incident is looked at again.
HOLD_SECONDS = 15.0
LEASE_SECONDS = 2.0 * SEND_SECONDS
FIRST_RETRY_SECONDS = 2.0
LONGEST_RETRY_SECONDS = 300.0
GIVE_UP_SECONDS = 24 * 3600.0

_UNSENT = Notification.state.in_(("waiting", "sending"))


class Notifier:
    def __init__(self, database: Database, targets: Sequence[Target], public_url: str) -> None:
        self._database, self._targets, self._public_url = database, targets, public_url
        self._since = {target.id: self._register(target) for target in targets}

    def start(self, every: Callable[[float, Callable[[], object]], None]) -> None:
        """Each target has a thread of its own, so a slow one holds up nothing else."""
        every(POLL_SECONDS, self.announce)
        for target in self._targets:
            every(POLL_SECONDS, partial(self.deliver, target))

    def announce(self) -> None:
        """Queue the new events that are news, once for each target."""
        new = select(Event).where(Event.announced == False).order_by(Event.id).limit(1000)  # noqa: E712
        with self._database.read() as db:
            if db.scalar(new.with_only_columns(Event.id).limit(1)) is None:
                return
        with self._database.write() as db:
            for event in db.scalars(new.with_for_update(skip_locked=True)).all():
                event.announced = True
                run = db.get_one(Run, event.run_id)
                # An imported log is history. What a real trainer left on disk is still news.
                if event.level is None or not (run.live or run.steerable):
                    continue
                for target_id in [each for each, since in self._since.items() if since <= event.time]:
                    due_at = event.time + SETTLE_SECONDS
                    if event.level != "failure":
                        sent = _queue(target_id, run.id).where(Notification.state == "sent")
                        last = db.scalar(sent.with_only_columns(func.max(Notification.due_at)))
                        due_at = max(due_at, (last or 0) + QUIET_SECONDS)
                    db.add(Notification(event_id=event.id, target_id=target_id, due_at=due_at))

    def deliver(self, target: Target) -> None:
        """Send one run's news. No transaction is open meanwhile."""
        due = select(Event.run_id).join(Notification).where(Notification.target_id == target.id, _UNSENT)
        with self._database.read() as db:
            run_id = db.scalar(due.where(Notification.due_at <= time.time()).order_by(Notification.due_at).limit(1))
        if run_id is None or (claim := self._claim(target, run_id)) is None:
            return
        message, event_ids, tries = claim
        if target.send(message):
            state, delay = "sent", 0.0
        else:
            state, delay = "waiting", min(FIRST_RETRY_SECONDS * 2 ** min(tries, 20), LONGEST_RETRY_SECONDS)
            logger.warning("Notification %s did not take a message. The next try is in %g s.", target.name, delay)
        with self._database.write() as db:
            claimed = update(Notification).where(
                Notification.target_id == target.id, Notification.event_id.in_(event_ids)
            )
            db.execute(claimed.values(state=state, due_at=time.time() + delay, tries=tries + 1))

    def _claim(self, target: Target, run_id: str) -> tuple[Message, list[int], int] | None:
        with self._database.write() as db:
            # The run's lock makes collectors take turns, and the second then finds nothing due.
            run, now = db.get(Run, run_id, with_for_update=True), time.time()
            queue = db.execute(_queue(target.id, run_id).where(_UNSENT).order_by(Event.id)).all()
            if run is None or not any(row.due_at <= now for row, _ in queue):
                return None
            situation, told = Situation(db, run), _told(db, target.id, run_id)
            incidents = {incident.id: incident for incident in situation.incidents}
            events, tries = [], 0
            for row, event in queue:
                if row.state == "sending" and row.due_at > now:
                    continue
                verdict = _verdict(situation, event, incidents.get(event.incident_id or 0), told)
                if row.tries and event.time < now - GIVE_UP_SECONDS:
                    row.state = "failed"
                    logger.error("Gave up a notification for %s after %d tries.", target.name, row.tries)
                elif verdict == "drop":
                    row.state = "dropped"
                elif verdict == "hold":
                    row.state, row.due_at = "waiting", now + HOLD_SECONDS
                else:
                    row.state, row.due_at, tries = "sending", now + LEASE_SECONDS, max(tries, row.tries)
                    events.append(event)
                    told.add(event.incident_id)
            if not events:
                return None
            return compose(run, events, incidents, self._public_url), [event.id for event in events], tries

    def _register(self, target: Target) -> float:
        with self._database.write() as db:
            with suppress(IntegrityError), db.begin_nested():
                db.add(tables.Target(id=target.id, since=time.time()))
            return db.get_one(tables.Target, target.id).since


def _queue(target_id: str, run_id: str) -> Select[Notification, Event]:
    query = select(Notification, Event).select_from(Notification).join(Event)
    return query.where(Notification.target_id == target_id, Event.run_id == run_id)


def _told(db: Session, target_id: str, run_id: str) -> set[int | None]:
    sent = _queue(target_id, run_id).where(Notification.state.in_(("sending", "sent")))
    return set(db.scalars(sent.with_only_columns(Event.incident_id)))


def _verdict(
    situation: Situation, event: Event, incident: Incident | None, told: set[int | None]
) -> Literal["send", "hold", "drop"]:
    """Judged at the moment of sending. What Steadyrun did to a run is told whatever has been muted."""
    if incident is None or not event.kind.startswith("incident_"):
        return "send"
    if event.kind == "incident_resolved":
        muted = incident.dismissed or situation.silenced(incident)
        return "send" if incident.id in told and not muted else "drop"
    # One that ended before the policy ever met it was a blip, or part of a backlog.
    if incident.acknowledged_by or (incident.status != "open" and not incident.handled):
        return "drop"
    if situation.silenced(incident):
        return "hold" if incident.status == "open" else "drop"
    return "send"

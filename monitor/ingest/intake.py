"""Taking in batches. Each is stored, judged and answered within one transaction."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from monitor.alerts.tally import tally
from monitor.commands import deliver
from monitor.ingest import incidents, records, supervision
from monitor.ingest.attempts import find_or_open_attempt, lock_free_runs, lock_or_create_run
from monitor.ingest.engines import Engines, Evaluator
from monitor.ingest.recent import remember
from monitor.rules import RuleSet, Sample
from monitor.situation import Situation
from monitor.store import writing
from monitor.store.database import Database
from monitor.store.rows import Piece, each_row, pieces_of
from monitor.store.runs import ALIVE_SECONDS, ENDED, add_event, lock_run, rows_of
from monitor.store.tables import Attempt, Command, Run
from trainer_agent.protocol import (
    MAX_SERIES,
    POLL_SECONDS,
    Batch,
    Heartbeat,
    Reply,
    SetupRecord,
    StepRecord,
    TableRecord,
    Verdict,
)

# Between these two silences the stall rule is told; after that it has had its say.
SILENCE_SECONDS = (ALIVE_SECONDS, 6 * 3600)
# In a large fleet, idle trainers ask less often, so that together they ask about this many times a second.
POLLS_PER_SECOND = 150
LONGEST_POLL_SECONDS = 4.0


class _Stored(NamedTuple):
    batch: Batch
    run: Run
    attempt: Attempt
    evaluator: Evaluator
    changed: bool
    gap: bool


class Intake:
    def __init__(self, database: Database, rules: Callable[[], RuleSet]) -> None:
        self._database, self._rules, self._engines = database, rules, Engines()
        self._started_at, self._poll_seconds = time.time(), POLL_SECONDS

    def ingest(self, batch: Batch) -> Reply:
        with self._database.write() as db:
            stored = self._store(db, lock_or_create_run(db, batch.origin), batch)
            reply = self._reply(Situation(db, stored.run), stored)
        self._keep_engine(stored)
        return reply

    def ingest_together(self, batches: Sequence[Batch]) -> list[Reply | None]:
        """Batches of many runs in one transaction, which costs a fraction of one each.

        None for a batch that is left to `ingest`: its run is new, is with another collector, or has come twice.
        """
        with self._database.write() as db:
            runs = lock_free_runs(db, [batch.origin.run_id for batch in batches])
            # The session finds these without a query for as long as they are referred to.
            held = rows_of(db, Attempt, list(runs)), rows_of(db, Command, list(runs))
            stored = {
                index: self._store(db, run, batch)
                for index, batch in enumerate(batches)
                if (run := runs.pop(batch.origin.run_id, None))
            }
            situations = Situation.of_all(db, [each.run for each in stored.values()])
            replies = {index: self._reply(each, stored[index]) for index, each in zip(stored, situations, strict=True)}
            del held
        for each in stored.values():
            self._keep_engine(each)
        return [replies.get(index) for index in range(len(batches))]

    def _store(self, db: Session, run: Run, batch: Batch) -> _Stored:
        attempt = find_or_open_attempt(db, run, batch)
        current, missing = attempt.id == run.attempt_id, batch.first - attempt.received
        if missing > 0:
            message = f"{missing} record{'s' * (missing > 1)} of attempt {attempt.number} never arrived."
            add_event(db, run, "gap", message, step=max(0, attempt.step))
        fresh = batch.records[max(0, -missing) :]
        if fresh or missing > 0:
            attempt.received = batch.first + len(batch.records)
        # The setup names the rules, and the rest is best read knowing how far the run has got.
        setups = [each for each in fresh if type(each) is SetupRecord]
        others = [each for each in fresh if type(each) not in (SetupRecord, StepRecord, TableRecord)]
        for setup in setups:
            records.apply(db, run, attempt, setup)
        evaluator = self._evaluator(db, run, attempt)
        rows = pieces_of(fresh, attempt.step)
        self._evaluate(db, run, attempt, evaluator, rows)
        writing.append(db, attempt, rows, evaluator.engine.state_dict, seal=evaluator.reloaded)
        if current and rows and attempt.command_id:
            supervision.confirm_rollback(db, run, attempt)
        for record in others:
            records.apply(db, run, attempt, record)
        heard = False
        if current:
            # What a killed trainer left in its spool does not make its silence any less worth an alarm.
            run.seen_at, run.live = time.time(), run.live or batch.live
            if batch.heartbeat and run.state == "running":
                run.phase = batch.heartbeat.phase
                heard = self._hear(db, run, attempt, evaluator, batch.heartbeat)
        if heard or (run.state in ENDED and attempt.tail_bytes):
            writing.append(db, attempt, [], evaluator.engine.state_dict, seal=True)
        return _Stored(batch, run, attempt, evaluator, changed=bool(fresh) or heard, gap=missing > 0)

    def _keep_engine(self, stored: _Stored) -> None:
        if stored.run.state not in ENDED:
            self._engines.give_back(stored.run, stored.attempt, stored.evaluator)

    def pace_polls(self) -> None:
        heard = select(func.count()).where(Run.seen_at > time.time() - ALIVE_SECONDS, Run.state == "running")
        with self._database.read() as db:
            seconds = (db.scalar(heard) or 0) / POLLS_PER_SECOND
        self._poll_seconds = min(max(POLL_SECONDS, seconds), LONGEST_POLL_SECONDS)

    def verdicts(self, run_id: str) -> dict[str, Verdict]:
        with self._database.read() as db:
            run = db.get(Run, run_id)
            return Situation(db, run).verdicts() if run else {}

    def check_silence(self) -> None:
        """Tell the rules about running trainers that have not been heard from."""
        now, (least, most) = time.time(), SILENCE_SECONDS
        with self._database.read() as db:
            quiet = select(Run.id).where(Run.seen_at.between(now - most, now - least), Run.state == "running", Run.live)
            run_ids = db.scalars(quiet).all()
        for run_id in run_ids:
            with self._database.write() as db:
                run = lock_run(db, run_id)
                # While this collector was down, nobody could have been heard.
                idle = now - max(run.seen_at, self._started_at)
                if idle < least or run.state != "running":
                    continue
                attempt = db.get_one(Attempt, run.attempt_id)
                evaluator = self._evaluator(db, run, attempt)
                heartbeat = Heartbeat(idle_seconds=idle, phase=run.phase)
                if self._hear(db, run, attempt, evaluator, heartbeat, silent=True) or evaluator.reloaded:
                    writing.append(db, attempt, [], evaluator.engine.state_dict, seal=True)
                    Situation(db, run).review()
            self._engines.give_back(run, attempt, evaluator)

    def pack_leftovers(self) -> None:
        """Make blocks of the tails that nothing will add to: an abandoned attempt's, or a dead trainer's."""
        over = (Attempt.id != Run.attempt_id) | (Run.seen_at < time.time() - SILENCE_SECONDS[1])
        with self._database.read() as db:
            found = select(Attempt.run_id, Attempt.id).join(Run).where(Attempt.tail_bytes > 0, over)
            leftovers = db.execute(found.limit(10)).all()
        for run_id, attempt_id in leftovers:
            with self._database.write() as db:
                run, attempt = lock_run(db, run_id), db.get_one(Attempt, attempt_id)
                engine = self._engines.take(db, run, attempt, self._rules()).engine
                writing.append(db, attempt, [], engine.state_dict, seal=True)

    def _evaluator(self, db: Session, run: Run, attempt: Attempt) -> Evaluator:
        evaluator = self._engines.take(db, run, attempt, self._rules())
        if evaluator.rebuilt:
            incidents.reconcile(db, run, attempt, evaluator.engine.open_incidents)
        if evaluator.problem and (evaluator.reloaded or (evaluator.rebuilt and not attempt.samples)):
            add_event(db, run, "rules", evaluator.problem)
        return evaluator

    @staticmethod
    def _evaluate(db: Session, run: Run, attempt: Attempt, evaluator: Evaluator, rows: Sequence[Piece]) -> None:
        if not rows:
            return
        refused = writing.register(db, run.id, rows, evaluator.series)
        if refused and not evaluator.crowded:
            evaluator.crowded = True
            add_event(
                db, run, "gap", f"A run has at most {MAX_SERIES} series. {refused[0]!r} and later ones are dropped."
            )
        timely, step, feed = [], attempt.step, evaluator.feed
        for piece in rows:
            # Values for a step that has passed are stored, but the rules only move forward.
            if piece.step >= step:
                timely.append(piece)
                for step, at, values, _, _ in each_row([piece], needed=evaluator.engine.reads):
                    if events := feed(Sample(step, values, at)):
                        incidents.record_events(db, run, attempt, events)
        attempt.step = step
        run.revision += 1
        if attempt.id == run.attempt_id and timely:
            run.step, run.stepped_at, run.recent = attempt.step, time.time(), remember(run.recent, timely)
            run.tally = tally(run.tally, timely, attempt.number, time.time())

    @staticmethod
    def _hear(
        db: Session, run: Run, attempt: Attempt, evaluator: Evaluator, heartbeat: Heartbeat, *, silent: bool = False
    ) -> bool:
        """Whether it changed the engine. Heartbeats are not stored, so the engine's state then has to be."""
        events = evaluator.feed(Sample(max(0, attempt.step), heartbeat=heartbeat, silent=silent))
        incidents.record_events(db, run, attempt, events)
        return bool(events)

    def _reply(self, situation: Situation, stored: _Stored) -> Reply:
        batch = stored.batch
        current = batch.origin.attempt_id == situation.run.attempt_id
        # An old incident in a backlog must neither act on a run that has recovered since, nor cost it a checkpoint.
        present = current and batch.live and batch.caught_up
        if stored.changed:
            situation.review(release=present)
        if not (current and batch.live):
            return Reply(fenced=batch.live)
        if not present:
            return Reply(orders=deliver(situation), gap=stored.gap)
        supervision.respond(situation)
        alerts = {
            f"{each.key} {each.severity}": f"{each.severity} at step {each.step}: {each.title}"
            for each in situation.open_incidents
        }
        if problem := stored.evaluator.problem:
            alerts["rules"] = problem
        # A paused trainer has nothing else to do, and a person is waiting for it.
        poll_seconds = self._poll_seconds if situation.run.state == "running" else POLL_SECONDS
        orders, verdicts = deliver(situation), situation.verdicts()
        return Reply(orders=orders, verdicts=verdicts, alerts=alerts, gap=stored.gap, poll_seconds=poll_seconds)

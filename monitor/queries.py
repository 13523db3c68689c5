"""Everything that the REST API and the dashboard read."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
from sqlalchemy import ColumnElement, Executable, Row, Select, and_, bindparam, case, func, or_, select, true
from sqlalchemy.orm import Session, undefer

from monitor import views
from monitor.errors import NotFound
from monitor.rules import runbook_path
from monitor.situation import Situation
from monitor.store.codec import Ints
from monitor.store.database import Database
from monitor.store.memo import Memo, RunMemo
from monitor.store.reading import read_details, read_histograms, read_series
from monitor.store.runs import ALIVE_SECONDS, ENDED, Stretch, find_run, lineage, on_lineage
from monitor.store.tables import Attempt, Checkpoint, Command, Event, Incident, Run
from monitor.store.writing import series_ids
from trainer_agent.protocol import HISTOGRAM_SIZE, MAX_STEP

# How long a trainer, and how long an import or upload, may go unheard before its run shows as lost.
LOST_SECONDS = {True: ALIVE_SECONDS, False: 3600}
# How long a run that crashed or was lost goes on asking for attention.
URGENT_SECONDS = 86400

_ATTEMPTS = (
    select(*(each for each in Attempt.__table__.c if each.name not in ("config", "environment")))
    .add_columns(Run.attempt_id.label("current_id"), Run.created_at)
    .join(Run, Run.id == Attempt.run_id)
    .where(Run.id == bindparam("run_id"))
)
_REVISION = select(Run.revision, Run.state, Run.seen_at, Run.live).where(Run.id == bindparam("run_id"))
_NO_SETTINGS: dict[str, Any] = {"config": {}, "environment": {}}
_INCIDENTS = (
    select(Incident).where(Incident.run_id == bindparam("run_id")).order_by(Incident.id).options(undefer(Incident.body))
)
_CHECKPOINTS = select(Checkpoint).where(Checkpoint.run_id == bindparam("run_id")).order_by(Checkpoint.time)
# A long run has thousands of deleted ones. Put so, and not as "other than deleted", the index passes over them.
_UNDELETED = _CHECKPOINTS.where(or_(Checkpoint.gone.is_(None), Checkpoint.gone == "damaged"))


class RunName(views.View):
    id: str
    name: str
    state: views.RunState
    created_at: float
    seen_at: float
    revision: int


class Queries:
    """Series follow the current lineage, or that of attempt number `attempt`."""

    def __init__(self, database: Database) -> None:
        self._database, self._memo = database, Memo()

    def runs(self, search: str = "", limit: int = 100, offset: int = 0) -> views.RunList:
        """Most urgent first: runs that are critical, paused, lost, warned about or lately crashed, then the newest."""
        with self._database.read() as db:
            total = db.scalar(select(func.count()).select_from(Run).where(_matching(search))) or 0
            rows = db.execute(_page(views.RunSummary, search, limit, offset))
            runs = [view(views.RunSummary, run, state=shown_state(run)) for run in rows]
        return views.RunList(runs=runs, total=total, next_offset=offset + limit if offset + limit < total else None)

    def run_names(self, search: str = "", limit: int = 100, offset: int = 0) -> list[RunName]:
        """The same runs, far more cheaply."""
        with self._database.read() as db:
            rows = db.execute(_page(RunName, search, limit, offset))
            return [view(RunName, run, state=shown_state(run)) for run in rows]

    def revision(self, run_id: str) -> tuple[int, views.RunState]:
        """Cheap, and different whenever the run's page would be."""
        with self._database.read() as db:
            run = _rows(db, _REVISION, run_id)[0]
            return run.revision, shown_state(run)

    def run(self, run_id: str) -> views.RunDetail:
        with self._situation(run_id) as situation:
            return _run_view(situation, _settings(situation.db, Attempt.run_id == run_id))

    def outline(self, run_id: str) -> views.RunDetail:
        """The run without its attempts' configs and environments, which are most of it. `attempt` has those."""
        with self._situation(run_id) as situation:
            return _run_view(situation, {})

    def attempt(self, run_id: str, number: int | None = None) -> views.AttemptView:
        with self._database.read() as db:
            attempt = _line(db, run_id, number)[0][-1].attempt
            return view(views.AttemptView, attempt, **_settings(db, Attempt.id == attempt.id)[attempt.id])

    def story(
        self, run_id: str
    ) -> tuple[views.RunDetail, list[views.IncidentView], list[views.CheckpointView], list[views.CommandView]]:
        """The outline, incidents, checkpoints that are not deleted, and commands, all as of one moment."""
        with self._situation(run_id) as situation:
            commands = [command_view(situation, each) for each in situation.commands]
            return _run_view(situation, {}), _incidents(situation), _checkpoints(situation, deleted=False), commands

    def incidents(self, run_id: str) -> list[views.IncidentView]:
        with self._situation(run_id) as situation:
            return _incidents(situation)

    def checkpoints(self, run_id: str, *, deleted: bool = True) -> list[views.CheckpointView]:
        with self._situation(run_id) as situation:
            return _checkpoints(situation, deleted=deleted)

    def commands(self, run_id: str) -> list[views.CommandView]:
        with self._situation(run_id) as situation:
            return [command_view(situation, each) for each in situation.commands]

    def events(self, run_id: str, limit: int = 200, offset: int = 0) -> list[views.EventView]:
        """Newest first."""
        with self._situation(run_id) as situation:
            page = select(Event).where(Event.run_id == run_id).order_by(Event.id.desc()).limit(limit).offset(offset)
            return [views.EventView.model_validate(each) for each in situation.db.scalars(page)]

    def series(
        self,
        run_id: str,
        names: Sequence[str],
        points: int | None = None,
        start: int = 0,
        end: int = MAX_STEP,
        attempt: int | None = None,
    ) -> dict[str, views.SeriesView]:
        """Whole, or thinned to `points` with every spike kept. A name that was never logged is empty."""
        with self._database.read() as db:
            line, created_at = _line(db, run_id, attempt)
            found = read_series(db, line, names, start, end, points, RunMemo(self._memo, created_at))
        return {
            name: views.SeriesView.model_construct(steps=steps.tolist(), values=values.tolist())
            for name, (steps, values) in found.items()
        }

    def histograms(
        self,
        run_id: str,
        names: Sequence[str] | None = None,
        points: int = 200,
        start: int = 0,
        end: int = MAX_STEP,
        attempt: int | None = None,
    ) -> list[views.HistogramView]:
        """Neighbouring steps are added up, to give at most `points` of each histogram."""
        with self._database.read() as db:
            line, _ = _line(db, run_id, attempt)
            if names is None:
                names = sorted(name for kind, name in series_ids(db, run_id) if kind == "histograms")
            width = (max(start, min(end, line[-1].attempt.step)) - start) // points + 1
            sums = {name: _Sums(start, width, points) for name in names}
            for name, steps, counts in read_histograms(db, line, list(sums), start, end, width):
                sums[name].add(steps, counts)
        return [each.view(name) for name, each in sums.items()]

    def details(
        self, run_id: str, name: str, start: int = 0, end: int = MAX_STEP, attempt: int | None = None, limit: int = 10
    ) -> list[views.DetailView]:
        """The last `limit` in the range, such as the worst sequences."""
        with self._database.read() as db:
            items = read_details(db, _line(db, run_id, attempt)[0], name, start, end, limit)
        return [views.DetailView(step=step, value=value) for step, value in items]

    @contextmanager
    def _situation(self, run_id: str) -> Iterator[Situation]:
        with self._database.read() as db:
            yield Situation(db, find_run(db, run_id))


class _Sums:
    """A histogram's counts, added up in `points` slots of `width` steps."""

    def __init__(self, start: int, width: int, points: int) -> None:
        self._start, self._width = start, width
        self._last_steps, self._sums = np.full(points, -1), np.zeros((points, HISTOGRAM_SIZE), np.int64)

    def add(self, steps: Ints, counts: Ints) -> None:
        slots = np.minimum((steps - self._start) // self._width, len(self._sums) - 1)
        # Where each stretch of one slot begins and ends. A slot comes twice only if steps were logged out of order.
        edges = [0, *(np.flatnonzero(slots[1:] != slots[:-1]) + 1).tolist(), len(slots)] if len(slots) else []
        for first, end in pairwise(edges):
            self._sums[slots[first]] += counts[first:end].sum(axis=0, dtype=np.int64)
        np.maximum.at(self._last_steps, slots, steps)

    def view[V: views.View](self, name: str) -> views.HistogramView:
        used = self._last_steps >= 0
        steps, counts = self._last_steps[used].tolist(), self._sums[used].tolist()
        return views.HistogramView.model_construct(name=name, steps=steps, counts=counts)


def view[V: views.View](kind: type[V], row: object, **given: Any) -> V:
    return kind.model_validate(
        {name: given[name] if name in given else getattr(row, name) for name in kind.model_fields}
    )


def shown_state(run: Run | Row[Any]) -> views.RunState:
    lost = run.state not in ENDED and run.seen_at < time.time() - LOST_SECONDS[run.live]
    return "lost" if lost else run.state  # type: ignore[return-value]


def incident_view(situation: Situation, row: Incident) -> views.IncidentView:
    told = {name: row.body[name] for name in ("opened_step", "explanation", "advice", "mendable", "evidence", "stack")}
    number = situation.attempts[row.attempt_id].number
    extras = {"attempt": number, "runbook": runbook_path(row.cause), "silenced": situation.silenced(row)}
    return view(views.IncidentView, row, **told, **extras)


def checkpoint_view(situation: Situation, row: Checkpoint) -> views.CheckpointView:
    attempt = situation.attempts.get(row.attempt_id)
    return view(
        views.CheckpointView,
        row,
        attempt=attempt and attempt.number,
        on_lineage=on_lineage(situation.line, row.attempt_id, row.step),
        available=row.keep and not row.gone,
    )


def command_view(situation: Situation, row: Command) -> views.CommandView:
    return view(views.CommandView, row, attempt=situation.attempts[row.attempt_id].number)


def _run_view(situation: Situation, settings: dict[str, dict[str, Any]]) -> views.RunDetail:
    run, attempts = situation.run, situation.attempts.values()
    names = sorted(series_ids(situation.db, run.id))
    return view(
        views.RunDetail,
        run,
        state=shown_state(run),
        attempt=situation.line[-1].attempt.number,
        attempts=[view(views.AttemptView, each, **settings.get(each.id, _NO_SETTINGS)) for each in attempts],
        automatic_rollbacks=sum(each.spends_budget for each in situation.commands),
        silences={rule: until for rule, until in run.silences.items() if until > time.time()},
        series=[name for kind, name in names if kind == "values"],
        histograms=[name for kind, name in names if kind == "histograms"],
    )


def _settings(db: Session, which: ColumnElement[bool]) -> dict[str, dict[str, Any]]:
    rows = db.execute(select(Attempt.id, Attempt.config, Attempt.environment).where(which))
    return {row.id: {"config": row.config, "environment": row.environment} for row in rows}


def _incidents(situation: Situation) -> list[views.IncidentView]:
    rows = situation.db.scalars(_INCIDENTS, {"run_id": situation.run.id}).all()
    return [incident_view(situation, each) for each in rows]


def _checkpoints(situation: Situation, *, deleted: bool) -> list[views.CheckpointView]:
    rows = situation.db.scalars(_CHECKPOINTS if deleted else _UNDELETED, {"run_id": situation.run.id}).all()
    return [checkpoint_view(situation, each) for each in rows]


def _matching(search: str) -> ColumnElement[bool]:
    search = search.replace("\0", "")
    if not search:
        return true()
    return or_(Run.name.icontains(search, autoescape=True), Run.id.startswith(search, autoescape=True))


def _page(kind: type[views.View], search: str, limit: int, offset: int) -> Select[Any]:
    """The columns for a view of runs. Ids are sorted first, so that no other run's recent values are read."""
    urgency = case(
        (Run.seen_at < time.time() - URGENT_SECONDS, 6),
        (Run.state == "failed", 4),
        (Run.state.in_(ENDED), 6),
        (Run.severity == "critical", 0),
        (Run.state == "paused", 1),
        (_lost(), 2),
        (Run.severity == "warning", 3),
        else_=5,
    )
    order = urgency, Run.created_at.desc(), Run.id
    ids = select(Run.id).where(_matching(search)).order_by(*order).limit(limit).offset(offset).correlate(None)
    return select(Run.live, *(getattr(Run, name) for name in kind.model_fields)).where(Run.id.in_(ids)).order_by(*order)


def _lost() -> ColumnElement[bool]:
    return or_(*(and_(Run.live == live, Run.seen_at < time.time() - limit) for live, limit in LOST_SECONDS.items()))


def _line(db: Session, run_id: str, number: int | None) -> tuple[list[Stretch], float]:
    """An attempt's lineage, and when the run was created. Plain rows stand in for attempts, at a third of the cost."""
    rows = _rows(db, _ATTEMPTS, run_id)
    for row in rows:
        if row.id == row.current_id if number is None else row.number == number:
            return lineage({each.id: each for each in rows}, row.id), row.created_at
    raise NotFound(f"This run has no attempt {number}.")


def _rows(db: Session, query: Executable, run_id: str) -> Sequence[Any]:
    rows = db.connection().execute(query, {"run_id": run_id}).all() if "\0" not in run_id else []
    if not rows:
        find_run(db, run_id)  # raises, with the usual words
    return rows

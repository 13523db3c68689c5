"""The runs as Prometheus metrics. All of it comes from the database, so every collector says the same."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from sqlalchemy import case, func, or_, select
from sqlalchemy.orm import Session, defer

from monitor.alerts.tally import GRAD_NORM_BOUNDS, LOG_RATIO_BOUNDS, recent_extremes
from monitor.queries import shown_state
from monitor.store.runs import ENDED, attempts_of, lineage, on_lineage
from monitor.store.tables import Attempt, Checkpoint, Command, Incident, Run
from monitor.views import RunState
from trainer_agent.protocol import Histogram, Signal

MAX_RUNS = 1000
# A run's histograms are more series than all the rest of it.
MAX_HISTOGRAM_RUNS = 100
# A run stays for a while after it was last heard from, so that alerts can see how it ended.
ENDED_SECONDS = 15 * 60
LOST_SECONDS = 24 * 3600

RUN = ["run_id", "run_name"]


def run_metrics(db: Session) -> Iterator[Metric]:
    now = time.time()
    ended = Run.state.in_(ENDED)
    exposed = (Run.live, Run.seen_at > now - LOST_SECONDS, or_(~ended, Run.seen_at > now - ENDED_SECONDS))
    total = db.scalar(select(func.count()).select_from(Run).where(*exposed)) or 0
    urgency = case((Run.severity == "critical", 0), (Run.severity == "warning", 1), else_=2)
    query = select(Run).where(*exposed).order_by(ended, urgency, Run.created_at.desc()).limit(MAX_RUNS)
    runs = {run.id: run for run in db.scalars(query.options(defer(Run.recent)))}
    current = select(Attempt.run_id, Attempt.number).join(Run, Run.attempt_id == Attempt.id).where(Run.id.in_(runs))
    numbers = dict(db.execute(current).all())
    yield GaugeMetricFamily("steadyrun_runs_omitted", "Live runs left out, beyond the limit.", total - len(runs))
    yield from _progress(runs, numbers, now)
    yield from _signals(runs, now)
    yield from _histograms(runs)
    yield from _incidents(db, runs, numbers)
    yield from _checkpoints(db, runs, numbers, now)
    yield _commands(db, runs)


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"steadyrun_run_{name}", text, labels=[*RUN, *labels])


def _progress(runs: dict[str, Run], numbers: dict[str, int], now: float) -> Iterator[Metric]:
    by_state = GaugeMetricFamily("steadyrun_runs", "Live runs in each state.", labels=["state"])
    state = _gauge("state", "1, under the state that the run is in.", "state")
    step = _gauge("step", "The run's step. A rollback lowers it.")
    attempt = _gauge("attempt", "The number of the current attempt. A rollback or a restart raises it.")
    age = _gauge("last_step_age_seconds", "Time since the last step arrived, or since the run began.")
    counts: Counter[str] = Counter()
    for run in runs.values():
        labels, shown = [run.id, run.name], shown_state(run)
        counts[shown] += 1
        state.add_metric([*labels, shown], 1)
        step.add_metric(labels, run.step)
        attempt.add_metric(labels, numbers[run.id])
        age.add_metric(labels, max(0, round(now - (run.stepped_at or run.created_at), 3)))
    for name in get_args(RunState):
        by_state.add_metric([name], counts[name])
    yield from (by_state, state, step, attempt, age)


def _signals(runs: dict[str, Run], now: float) -> Iterator[Metric]:
    last = _gauge("signal", "A signal's latest value.", "attempt", "signal")
    highest = _gauge("signal_recent_max", "Its highest in the last two minutes; NaN is +Inf.", "attempt", "signal")
    lowest = _gauge("signal_recent_min", "Its lowest in the last two minutes; NaN is -Inf.", "attempt", "signal")
    broken = CounterMetricFamily("steadyrun_run_non_finite_values", "NaN or infinite values of signals.", labels=RUN)
    for run in runs.values():
        broken.add_metric([run.id, run.name], run.tally.get("non_finite", 0))
        for signal, value in run.tally.get("last", {}).items():
            last.add_metric([run.id, run.name, str(run.tally["attempt"]), signal], value)
        for attempt, extremes in recent_extremes(run.tally, now).items():
            for signal, (low, high) in extremes.items():
                labels = [run.id, run.name, str(attempt), signal]
                highest.add_metric(labels, high)
                lowest.add_metric(labels, low)
    yield from (last, highest, lowest, broken)


def _histograms(runs: dict[str, Run]) -> Iterator[Metric]:
    norms = HistogramMetricFamily("steadyrun_run_grad_norm", "Gradient norms before clipping.", labels=RUN)
    ratios = HistogramMetricFamily(
        "steadyrun_run_log_ratio", "Policy and mismatch log ratios.", labels=[*RUN, "ratio", "level"]
    )
    for run in [run for run in runs.values() if run.tally.get("counts")][:MAX_HISTOGRAM_RUNS]:
        labels, counts = [run.id, run.name], run.tally["counts"]
        if found := counts.get(Signal.GRAD_NORM):
            norms.add_metric(labels, _buckets(GRAD_NORM_BOUNDS, found), run.tally["grad_norm_sum"])
        for name in Histogram:
            if found := counts.get(name):
                # By convention, a histogram with negative buckets has no sum.
                ratios.add_metric([*labels, *name.split("/")], _buckets(LOG_RATIO_BOUNDS, found), None)
    yield from (norms, ratios)


def _buckets(bounds: Sequence[float], counts: Sequence[float]) -> list[tuple[str, float]]:
    return list(zip([*map(str, bounds), "+Inf"], accumulate(counts), strict=True))


def _incidents(db: Session, runs: dict[str, Run], numbers: dict[str, int]) -> Iterator[Metric]:
    labels = ("attempt", "rule", "cause", "severity", "muted")
    present = _gauge("open_incidents", "Open incidents. Muted ones are acknowledged or silenced.", *labels)
    columns = (Incident.run_id, Incident.rule, Incident.cause, Incident.severity, Incident.acknowledged_by)
    query = select(*columns).where(Incident.run_id.in_(runs), Incident.status == "open", ~Incident.dismissed)
    counts: Counter[tuple[str, ...]] = Counter()
    for run_id, rule, cause, severity, acknowledged_by in db.execute(query):
        run = runs[run_id]
        if run.state not in ENDED:
            muted = acknowledged_by or any(run.silences.get(name, 0) > time.time() for name in (rule, "*"))
            counts[run_id, run.name, str(numbers[run_id]), rule, cause, severity, "true" if muted else "false"] += 1
    for key, count in counts.items():
        present.add_metric(key, count)
    opened = CounterMetricFamily("steadyrun_run_incidents", "Incidents opened.", labels=RUN)
    totals = select(Incident.run_id, func.count()).where(Incident.run_id.in_(runs)).group_by(Incident.run_id)
    found = dict(db.execute(totals).all())
    for run in runs.values():
        opened.add_metric([run.id, run.name], found.get(run.id, 0))
    yield from (present, opened)


def _checkpoints(db: Session, runs: dict[str, Run], numbers: dict[str, int], now: float) -> Iterator[Metric]:
    age = _gauge("healthy_checkpoint_age_seconds", "Age of the last healthy checkpoint; +Inf if there is none.")
    step = _gauge("healthy_checkpoint_step", "Step of the last healthy checkpoint.")
    usable = (Checkpoint.gone.is_(None), Checkpoint.health == "healthy", Checkpoint.keep, Checkpoint.finite)
    query = select(Checkpoint.run_id, Checkpoint.attempt_id, Checkpoint.step, Checkpoint.time)
    healthy: dict[str, list[Any]] = defaultdict(list)
    for row in db.execute(query.where(Checkpoint.run_id.in_(runs), Checkpoint.kind != "postmortem", *usable)):
        healthy[row.run_id].append(row)
    for run in runs.values():
        rows = healthy[run.id]
        newest = max(rows, key=lambda row: row.step, default=None)
        # Only just after a branch can the newest belong to an abandoned attempt.
        if newest and newest.attempt_id != run.attempt_id and numbers[run.id] > 1:
            line = lineage(attempts_of(db, run.id), run.attempt_id)
            rows = [row for row in rows if on_lineage(line, row.attempt_id, row.step)]
            newest = max(rows, key=lambda row: row.step, default=None)
        if newest:
            step.add_metric([run.id, run.name], newest.step)
        if newest or run.restorable:
            age.add_metric([run.id, run.name], max(0, round(now - newest.time, 3)) if newest else float("inf"))
    yield from (age, step)


def _commands(db: Session, runs: dict[str, Run]) -> Metric:
    family = CounterMetricFamily(
        "steadyrun_run_commands", "Rollbacks that were applied, and commands that failed.", labels=[*RUN, "outcome"]
    )
    for outcome, condition in {"rolled_back": Command.applied, "failed": Command.state == "failed"}.items():
        query = select(Command.run_id, func.count()).where(Command.run_id.in_(runs), condition).group_by(Command.run_id)
        found = dict(db.execute(query).all())
        # Zeros too: `increase` cannot see a counter's first value.
        for run in runs.values():
            family.add_metric([run.id, run.name, outcome], found.get(run.id, 0))
    return family

"""What the terminal and the page both show of a report: its series, thinned for drawing, and a few sentences."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from monitor.logs.analysis import Report
from monitor.logs.log import Attempt
from monitor.rules import Incident
from trainer_agent.protocol import Signal

Floats = NDArray[np.float64]

_FIRST = [Signal.REWARD, Signal.GRAD_NORM, Signal.LOSS, Signal.ENTROPY, Signal.MULT_PROB_ERROR]
_ORDER = list(dict.fromkeys([*_FIRST, *Signal]))


@dataclass
class Series:
    key: str
    signal: str | None
    steps: Floats
    values: Floats

    @cached_property
    def finite(self) -> Floats:
        return self.values[np.isfinite(self.values)]

    @cached_property
    def logarithmic(self) -> bool:
        """Whether a spike or a collapse would flatten the rest on a linear scale."""
        positive = self.finite[self.finite > 0]
        if len(positive) < 2 or self.finite.min() < 0 or self.signal in (Signal.REWARD, Signal.LEARNING_RATE):
            return False
        return bool(positive.max() / 50 > np.quantile(positive, 0.1, method="lower"))

    def heights(self, values: Floats) -> Floats:
        """From 0 to 1 over the series' range. Zeros lie on the floor of a logarithmic scale."""
        low, high = self.limits
        with np.errstate(all="ignore"):
            if self.logarithmic:
                values, low, high = np.log(np.maximum(values, low)), math.log(low), math.log(high)
            return np.clip((values / 2 - low / 2) / (high / 2 - low / 2), 0, 1) if high / 2 > low / 2 else values * 0

    @cached_property
    def limits(self) -> tuple[float, float]:
        shown = self.finite[self.finite > 0] if self.logarithmic else self.finite
        return (float(shown.min()), float(shown.max())) if len(shown) else (0.0, 0.0)

    def buckets(self, first: float, last: float, count: int) -> Iterator[tuple[int, Floats, Floats]]:
        """The steps and values in each of `count` equal spans of steps that has any."""
        index = np.minimum((self.steps - first) / max(last - first, 1) * count, count - 1).astype(int)
        starts = np.flatnonzero(np.diff(index, prepend=-1))
        for start, end in zip(starts, [*starts[1:], len(index)], strict=False):
            yield int(index[start]), self.steps[start:end], self.values[start:end]


def series_of(report: Report, attempts: list[tuple[Attempt, float]]) -> list[Series]:
    """The series that the rules followed, over the given attempts' own steps up to each limit."""
    logged = set(report.log.keys)
    cited = [item.series for incident in report.incidents.values() for item in incident.evidence]
    keys = sorted(report.recognised, key=lambda key: _ORDER.index(report.recognised[key]))
    points: dict[str, tuple[list[int], list[float]]] = {
        key: ([], []) for key in [*keys, *cited, *sorted(report.log.reading.watched)] if key in logged
    }
    places: dict[int, list[tuple[int, list[int], list[float]]]] = {}
    for attempt, upto in attempts:
        for step in sorted(step for step in attempt.parts if step <= upto):
            for part in attempt.parts[step]:
                if id(part.keys) not in places:
                    places[id(part.keys)] = [(at, *points[key]) for at, key in enumerate(part.keys) if key in points]
                for at, steps, values in places[id(part.keys)]:
                    steps.append(step)
                    values.append(part.numbers[at])
    return [
        Series(key, report.recognised.get(key), np.array(steps, float), np.array(values))
        for key, (steps, values) in points.items()
        if steps
    ]


def worst_first(report: Report) -> list[tuple[int, Incident]]:
    incidents = [(attempt, incident) for (attempt, _), incident in report.incidents.items()]
    return sorted(incidents, key=lambda item: (item[1].severity != "critical", item[0], item[1].step))


def spans(report: Report, key: str, last: float) -> list[tuple[str, float, float]]:
    """The severity, first step and last step of each incident on the final lineage that cites `key`; worst last."""
    limits = {attempt.number: upto for attempt, upto in report.log.attempts[-1].lineage()}
    found: list[tuple[str, float, float]] = []
    for attempt, incident in reversed(worst_first(report)):
        onsets = [item.onset_step for item in incident.evidence if item.series in (key, report.recognised.get(key))]
        if onsets and incident.opened_step <= limits.get(attempt, -1):
            end = last if incident.resolved_step is None else incident.resolved_step
            found.append((incident.severity, float(min(onsets)), min(end, limits[attempt])))
    return found


def verdict(report: Report) -> tuple[str, str]:
    """The worst severity, or "clear", and a sentence."""
    incidents = worst_first(report)
    critical = sum(incident.severity == "critical" for _, incident in incidents)
    counts = [plural(critical, "critical incident")] * bool(critical)
    counts += [plural(len(incidents) - critical, "warning")] * (len(incidents) > critical)
    if counts:
        return incidents[0][1].severity, " and ".join(counts)
    if report.log.longest < 15:
        return "warning", "No incidents, but the log is too short for most rules, which need about 15 steps"
    return "clear", "No incidents"


def extent(report: Report) -> str:
    log = report.log
    steps = [step for attempt in log.attempts for step in attempt.parts]
    return f"{log.reading.format}, {plural(len(steps), 'logged step')} from {min(steps):,} to {max(steps):,}"


def notes(report: Report) -> list[str]:
    restarts = [
        f"Attempt {attempt.number} restarts at step {attempt.branch_step + 1:,}." for attempt in report.log.attempts[1:]
    ]
    if len(restarts) > 6:
        restarts[3:-2] = [f"{len(restarts) - 5} more restarts follow."]
    return [*([" ".join(restarts)] if restarts else []), *report.log.reading.notes.values()]


def timing(report: Report, attempt: int, incident: Incident) -> str:
    words = f"Began at step {incident.onset_step:,}, raised at {incident.step:,}"
    words += f", over by {incident.resolved_step:,}" if incident.resolved_step is not None else ""
    words += f", in attempt {attempt}" if len(report.log.attempts) > 1 else ""
    return f"{words}. Cause: {incident.cause}."


def remedy(incident: Incident) -> str:
    if incident.severity == "critical" and incident.mendable:
        return f"Resume from a checkpoint before step {incident.onset_step:,}. {incident.advice}"
    return incident.advice


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def short(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.4g}" if 1 <= value < 1.1 else f"{value:.3g}"

"""Users' own rules: thresholds, spikes and drifts on any series."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isfinite, log

from monitor.rules.board import Symptom
from monitor.rules.config import UserRule
from monitor.rules.gauges import DOWN, UP, Gauge, Watch
from monitor.rules.history import KEEP
from monitor.rules.run import Run
from monitor.rules.shifts import follow
from monitor.rules.stats import mean, median
from monitor.rules.track import SETTLE_ROWS, Shift, Track
from monitor.rules.types import Evidence
from monitor.rules.wording import evidence_of, move, number

# Keeps a user's rule apart from a built-in one of the same name.
PREFIX = "user:"
_CALM_ROWS = 5
_BASELINE_ROWS = 8


@dataclass(slots=True)
class UserState:
    # The rule that this state was built under; when it changes, the rule starts afresh.
    rule: UserRule
    fed: bool = False
    track: Track = field(default_factory=Track)
    # A spike's baseline: recent values that were not spikes.
    ordinary: list[float] = field(default_factory=list)
    onset_step: int = 0
    last_step: int = -1
    hits: int = 0
    clean: int = 0


class UserCheck:
    def __init__(self, name: str, rule: UserRule) -> None:
        self.name, self.rule = PREFIX + name, rule
        size = log(rule.factor) if rule.factor else rule.by or 0
        self.watch = Watch(self.name, UP if rule.direction == "up" else DOWN, size, rows=rule.for_steps or 8)
        # A tiny floor lets a fall to exactly zero count as a fall by any factor.
        self.gauge = Gauge(self.name, rule.series, watches=(self.watch,), floor=1e-30 if rule.factor else None)

    def observe(self, run: Run, state: UserState, key: str, values: Sequence[float]) -> None:
        state.fed = True
        if self.rule.kind == "threshold":
            self._threshold(run, state, key, values)
            return
        readings = [r for value in values if isfinite(value) and (r := self.gauge.read(value)) is not None]
        if readings and self.rule.kind == "spike":
            self._spike(run, state, key, readings)
        elif readings and state.track.last_step != run.step:
            self._drift(run, state.track, key, mean(readings))

    def _threshold(self, run: Run, state: UserState, key: str, values: Sequence[float]) -> None:
        above, below = self.rule.above, self.rule.below
        for value in values:
            if above is not None and value > above:
                self._hit(run, state, key, f"{key} is {number(value)}, above {above:g}", above, value)
                return
            if below is not None and value < below:
                self._hit(run, state, key, f"{key} is {number(value)}, below {below:g}", below, value)
                return
        # A NaN is on neither side of a limit.
        if any(map(isfinite, values)):
            self._miss(run, state)

    def _spike(self, run: Run, state: UserState, key: str, readings: list[float]) -> None:
        direction = self.watch.direction
        if state.hits >= SETTLE_ROWS + (self.rule.for_steps or 1) and self.rule.severity == "warning":
            state.ordinary.clear()
        if len(state.ordinary) >= _BASELINE_ROWS:
            usual, peak = median(state.ordinary), max(readings) if direction == UP else min(readings)
            if direction * (peak - usual) >= self.watch.size:
                baseline, value = self.gauge.unread(usual), self.gauge.unread(peak)
                self._hit(run, state, key, move(key, baseline, value), baseline, value)
                return
        state.ordinary.append(mean(readings))
        del state.ordinary[:-KEEP]
        self._miss(run, state)

    def _drift(self, run: Run, track: Track, key: str, reading: float) -> None:
        def judge(run: Run, gauge: Gauge, watch: Watch, shift: Shift) -> Symptom | None:
            if self.name in run.board.symptoms or not track.holds(gauge, shift, self.watch.size, watch.rows):
                return None
            track.date(gauge, shift)
            return self._symptom(run.evidence(gauge, self.name, shift, track))

        track.key = key
        track.add(self.gauge, run.step, reading)
        if track.shifts:
            follow(run, self.gauge, self.watch, track, judge)

    def _hit(self, run: Run, state: UserState, key: str, text: str, baseline: float, value: float) -> None:
        if state.hits == 0:
            state.onset_step = run.step
        if state.last_step != run.step or state.hits == 0:
            state.hits += 1
        state.last_step, state.clean = run.step, 0
        if state.hits >= (self.rule.for_steps or 1) and self.name not in run.board.symptoms:
            run.board.put(self._symptom(evidence_of(self.name, key, state.onset_step, run.step, text, baseline, value)))

    def _miss(self, run: Run, state: UserState) -> None:
        if state.last_step != run.step:
            state.last_step, state.hits, state.clean = run.step, 0, state.clean + 1
            if state.clean >= _CALM_ROWS:
                run.board.clear(self.name)

    def _symptom(self, evidence: Evidence) -> Symptom:
        rule = self.rule
        reason = f"That breaks the rule '{self.name.removeprefix(PREFIX)}'."
        advice = rule.message
        return Symptom(evidence, rule.severity, rule.cause, reason, group=self.name, advice=advice, action=rule.action)

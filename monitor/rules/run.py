"""What the rules know about one run, and the questions that several of them ask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import gcd, isfinite

from monitor.rules.board import Board
from monitor.rules.gauges import REWARD, Gauge
from monitor.rules.stats import mean, median, noise, z_score
from monitor.rules.streaks import Streak
from monitor.rules.track import RECENT, Shift, Track
from monitor.rules.types import Evidence
from monitor.rules.wording import evidence_of, move
from trainer_agent.protocol import Signal

# One sample's values, by signal.
type Readings = dict[str, Sequence[float]]

# Clean steps after which a passing event is over.
CALM_ROWS = 10
_CLUES = (
    Signal.MISMATCH_RATIO_MEAN.value,
    Signal.MISMATCH_ABS_MEAN.value,
    Signal.ZERO_VARIANCE_GROUPS.value,
    Signal.TRUNCATED.value,
    Signal.TOKENS.value,
    Signal.MISMATCH_TAIL_FRACTION.value,
)
_MAX_STRIDE = 32
_MAX_LAYERS = 200
_LAYER_FACTOR = 3
# The share of a move after which it has surely begun.
_BEGUN = 0.25


@dataclass(slots=True)
class Repeats:
    """Some trainers log one rollout's reward again with each update on it, which would pass for many measurements."""

    value: float = 0.0
    count: int = 0
    changes: int = 0
    # The greatest common divisor of the numbers of times that each value came.
    stride: int = 0

    def echoes(self, value: float) -> bool:
        if value != self.value and self.count:
            self.stride, self.changes, self.count = gcd(self.stride, self.count), self.changes + 1, 0
        self.value, self.count = value, self.count + 1
        if not 1 < self.stride <= _MAX_STRIDE:
            return False
        # After one change the stride is only a guess, which a longer stay refutes.
        return (self.count - 1) % self.stride != 0 and (self.changes > 1 or self.count <= self.stride)

    @property
    def just_confirmed(self) -> bool:
        return self.changes == 2 and self.count == 1 and 1 < self.stride <= _MAX_STRIDE


@dataclass(slots=True)
class Run:
    step: int = -1
    # Distinct steps seen.
    rows: int = 0
    # The logged key that feeds each signal.
    keys: dict[str, str] = field(default_factory=dict)
    tracks: dict[str, Track] = field(default_factory=dict)
    # The newest finite value of the signals that serve as clues.
    latest: dict[str, float] = field(default_factory=dict)
    # Each layer's usual and newest gradient norm.
    layers: dict[str, list[float]] = field(default_factory=dict)
    # The newest mismatch in each range of token positions, as the agent names them.
    positions: dict[str, float] = field(default_factory=dict)
    signed_loss: bool = False
    streaks: dict[str, Streak] = field(default_factory=dict)
    repeats: Repeats = field(default_factory=Repeats)
    board: Board = field(default_factory=Board)

    def note_clues(self, readings: Readings) -> None:
        for signal in _CLUES:
            if (values := readings.get(signal)) and isfinite(values[-1]):
                self.latest[signal] = values[-1]
        if (losses := readings.get(Signal.LOSS)) and (losses[0] < 0 or (losses[0] == 0 and self.rows <= 2)):
            self.signed_loss = True

    @property
    def supervised(self) -> bool:
        """Whether the loss measures the model. A policy-gradient loss wanders about zero and says nothing."""
        key = self.keys.get(Signal.LOSS, "")
        reinforced = Signal.REWARD in self.keys or Signal.POLICY_CLIP_FRACTION in self.keys
        return not (reinforced or self.signed_loss or "pg_" in key or "policy" in key)

    def count(self, rule: str, holds: bool, calm: int = CALM_ROWS) -> Streak | None:
        """Note whether a rule's condition holds, and if so return its episode. `calm` clean steps clear its symptom."""
        streak = self.streaks.get(rule)
        if holds and streak:
            streak.hit(self.step)
        elif holds:
            streak = self.streaks[rule] = Streak(self.step, self.rows, self.step)
        elif streak:
            streak.miss(self.step)
            if streak.clean >= calm:
                del self.streaks[rule]
                self.board.clear(rule)
        return streak if holds else None

    def note_layers(self, layers: list[tuple[str, str]], values: Mapping[str, Sequence[float]]) -> None:
        """`layers` are the keys of their norms, and their names."""
        settled = self.rows > 2 * RECENT
        for key, name in layers:
            norms = values[key]
            if not norms or not isfinite(norm := norms[0] if len(norms) == 1 else max(norms)):
                continue
            if known := self.layers.get(name):
                # The usual norm moves by at most 1% a step, so that it outlasts an explosion.
                usual, known[1] = known[0], norm
                known[0] = usual * (1.01 if norm > usual else 0.99) if settled and usual else norm
            elif len(self.layers) < _MAX_LAYERS:
                self.layers[name] = [norm, norm]

    def culprit_layer(self) -> str:
        """A clause that names the layer whose gradient grew far more than the others', if one did."""
        factors = {name: norm / usual for name, (usual, norm) in self.layers.items() if usual > 0}
        if len(factors) < 2:
            return ""
        name = max(factors, key=factors.__getitem__)
        factor = factors.pop(name)
        return f", most of all in {name}" if factor > _LAYER_FACTOR * max(1, median(list(factors.values()))) else ""

    def reward_improves(self, onset_step: int) -> bool:
        """Whether reward is visibly higher now than before `onset_step`."""
        track = self.tracks.get(REWARD.name)
        if track is None or REWARD.watches[0].rule in self.board.symptoms:
            return False
        before, after = track.before(onset_step + 1, 24), track.since(onset_step + 1)
        if len(before) < RECENT:
            before = after[: max(2, len(after) // 4)]
        after = after[len(after) // 2 :]
        if len(before) < 2 or len(after) < 2:
            return False
        sigma, gain = noise(before + after), mean(after) - mean(before)
        # Against the last few values too, or a reward that rose until the onset and stopped there would count.
        still_rising = z_score(mean(after) - mean(before[-6:]), sigma, len(before[-6:]), len(after)) > 1.5
        return still_rising and gain > 0.05 * abs(mean(before)) and z_score(gain, sigma, len(before), len(after)) > 2

    def evidence(self, gauge: Gauge, rule: str, shift: Shift, track: Track | None = None) -> Evidence:
        """A shift in the unit in which its series was logged."""
        track = track or self.tracks[gauge.name]
        recent = track.tail(min(max(track.age(shift), 1), RECENT * shift.span))
        readings = shift.direction * shift.baseline.centre, median(recent) if gauge.robust else mean(recent)
        baseline, value = (_as_logged(track.signal, gauge.unread(reading)) for reading in readings)
        text = move(gauge.label, baseline, value) + (self.culprit_layer() if track.signal == Signal.GRAD_NORM else "")
        return evidence_of(rule, track.key, self._onset(track, shift, readings[1]), self.step, text, baseline, value)

    def _onset(self, track: Track, shift: Shift, reading: float) -> int:
        """A rise of the learning rate is dated exactly. A fitted onset before it stands if the move had begun."""
        rate = self.board.symptoms.get("learning_rate_rise")
        if rate is None or rate.onset_step <= shift.onset_step or self.board.modes.get(rate.evidence.rule) == "off":
            return shift.onset_step
        before = track.before(rate.onset_step, 2 * RECENT) or [reading]
        then, now = (shift.direction * value - shift.baseline.centre for value in (mean(before), reading))
        return shift.onset_step if then > _BEGUN * now else rate.onset_step


def _as_logged(signal: str, value: float) -> float:
    if signal == Signal.MULT_PROB_ERROR:
        return value + 1
    if signal == Signal.MISMATCH_PROB_GAP:
        return value / 3
    return value * value if signal in (Signal.MISMATCH_K3, Signal.MISMATCH_K1) else value

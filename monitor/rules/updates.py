"""Rules on the optimizer's updates: non-finite, spiking or absent gradients, and a learning rate that jumps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf, isfinite, log

from monitor.rules.board import Symptom
from monitor.rules.gauges import GRAD_NORM, LOSS, REWARD
from monitor.rules.run import Readings, Run
from monitor.rules.stats import mean, median
from monitor.rules.streaks import Streak
from monitor.rules.track import SETTLE_ROWS
from monitor.rules.wording import evidence_of, move, number
from trainer_agent.protocol import Severity, Signal

GRAD_SPIKE = log(20)
RATE_RISE = 2.5
# Logged steps without a gradient: a warning, and a failure even where rewards are merely sparse.
IDLE_ROWS = 20
HOPELESS_ROWS = 60
# A float16 loss scaler skips its first updates on purpose while it finds its scale.
_CALIBRATION_ROWS = 15
_MAX_UPDATES = 1000


@dataclass(slots=True)
class NonFinite:
    """What the current step has shown of its updates so far; it may arrive in several samples."""

    step: int = -1
    finite: list[bool] = field(default_factory=list)
    skipped: list[bool] = field(default_factory=list)

    def observe(self, run: Run, readings: Readings) -> None:
        if run.step != self.step:
            self.step, self.finite, self.skipped = run.step, [], []
        norms, skips = readings.get(Signal.GRAD_NORM), readings.get(Signal.UPDATE_SKIPPED)
        if norms and len(self.finite) < _MAX_UPDATES:
            self.finite += map(isfinite, norms)
        if skips and len(self.skipped) < _MAX_UPDATES:
            self.skipped += [skip > 0 for skip in skips]
        broken = [signal for signal, values in readings.items() if not isfinite(sum(values))]
        if _loss_vanished(run, readings):
            broken.append(Signal.LOSS)
        if not (broken or run.streaks or any(self.skipped)):
            return

        # The norm decides where it is logged: a loss that is NaN beside finite gradients harms nothing.
        main = Signal.GRAD_NORM if Signal.GRAD_NORM in run.keys else Signal.LOSS
        if main in readings or skips:
            streak = run.count("non_finite", main in broken or any(self.skipped) or not all(self.finite))
            if streak and run.board.severity("non_finite") != "critical":
                self._report(run, streak, run.keys.get(main) or run.keys[Signal.UPDATE_SKIPPED])

        side = [signal for signal in broken if signal != main]
        streak = run.count("non_finite_metric", bool(side) and "non_finite" not in run.streaks)
        # A sample without the main signal may be followed by one that explains it.
        if streak and "non_finite_metric" not in run.board.symptoms and (streak.hits > 1 or main in readings):
            key = run.keys[side[0]]
            evidence = evidence_of("non_finite_metric", key, streak.onset_step, run.step, f"{key} is not finite")
            reason = "No update is known to be affected. A metric that divides by an empty mask does this."
            advice = "No rollback is needed. Guard the metric's denominator."
            run.board.put(Symptom(evidence, "warning", "non_finite", reason, group="non_finite_metric", advice=advice))

    def _report(self, run: Run, streak: Streak, key: str) -> None:
        applied = len(self.finite) == len(self.skipped) and (False, False) in zip(
            self.finite, self.skipped, strict=True
        )
        if streak.onset_row <= 2:
            repeated = streak.in_a_row >= _CALIBRATION_ROWS or (bool(self.skipped) and streak.hits >= _CALIBRATION_ROWS)
        else:
            # Without word of skips, a log may hold only a sample of the updates, so only an unbroken row counts.
            repeated = streak.in_a_row >= 3 or (bool(self.skipped) and streak.hits >= 4)
        onset, state = streak.onset_step, "not finite" if self.finite else "not finite or exactly 0"
        if applied:
            text, reason = f"an update with a non-finite {key} was applied", "The weights cannot be trusted after it."
        elif repeated:
            what = "updates were skipped" if any(self.skipped) else f"{key} was {state}"
            text, reason = f"{what} on {streak.hits} steps", "It keeps happening, so it is not one bad batch."
            # Then the fault may lie in the weights, which the step before left behind.
            onset = max(0, streak.onset_step - 1)
        elif any(self.skipped):
            text, reason = "an update was skipped", "It did not reach the weights."
        else:
            text, reason = f"{key} is {state}", "Most trainers skip such an update; it is critical if it lasts."
        severity: Severity = "critical" if applied or repeated else "warning"
        run.board.put(Symptom(evidence_of("non_finite", key, onset, run.step, text), severity, "non_finite", reason))


def _loss_vanished(run: Run, readings: Readings) -> bool:
    """Hugging Face Trainer logs a loss that stays NaN as exactly 0, which no supervised loss reaches at a stroke."""
    losses = readings.get(Signal.LOSS)
    if not losses or any(losses) or Signal.GRAD_NORM in run.keys or LOSS.name not in run.tracks:
        return False
    recent = run.tracks[LOSS.name].tail(8)
    return "non_finite" in run.streaks or (len(recent) == 8 and min(recent) > 0.05)


def check_grad_spike(run: Run, norms: Sequence[float]) -> None:
    """Far above the usual norm and above every recent one: a run that often spikes has no news in one more."""
    track, peak = run.tracks.get(GRAD_NORM.name), max(filter(isfinite, norms), default=0)
    past = track.levels[0].values if track else []
    suspect = len(past) >= 10 and peak > 0 and log(peak) > past[-1] + 1
    streak = run.count("grad_spike", suspect and log(peak) > max(median(past) + GRAD_SPIKE, max(past) + 1))
    if streak and "grad_spike" not in run.board.symptoms:
        usual = GRAD_NORM.unread(median(past))
        text = f"gradient norm spiked from {number(usual)} to {number(peak)}{run.culprit_layer()}"
        evidence = evidence_of("grad_spike", run.keys[Signal.GRAD_NORM], streak.onset_step, run.step, text, usual, peak)
        reason = "One spike is most often one bad batch, and clipping absorbs it."
        run.board.put(Symptom(evidence, "warning", "optimization", reason))


def check_learning_signal(run: Run, readings: Readings) -> None:
    for source in (Signal.GRAD_NORM, Signal.ZERO_VARIANCE_GROUPS, Signal.TOKENS):
        if source in run.keys:
            break
    if source not in readings:
        return
    uniform = run.latest.get(Signal.ZERO_VARIANCE_GROUPS, 0) >= 1
    empty = run.latest.get(Signal.TOKENS) == 0
    still = source == Signal.GRAD_NORM and not any(readings[source])
    streak = run.count("no_signal", still or uniform or empty, calm=3)
    if streak is None or streak.in_a_row < IDLE_ROWS or run.board.severity("no_signal") == "critical":
        return
    reward = run.tracks.get(REWARD.name)
    rewards = reward.tail(IDLE_ROWS) if reward else []
    constant = uniform or (len(rewards) == IDLE_ROWS and len(set(rewards)) == 1)
    # A task that is solved has nothing left to teach, which is no failure.
    solved = reward is not None and bool(rewards) and mean(rewards) > min(reward.start, 0) + 1e-9
    truncated = run.latest.get(Signal.TRUNCATED, 0) >= 1
    if empty:
        reason = "The loss mask holds no tokens."
    elif truncated:
        reason = "Every response hits the length limit."
    elif constant:
        reason = "All responses to a prompt get the same reward, so every advantage is zero."
    else:
        reason = "The gradient norm is exactly zero."
    stuck = (still and truncated) or (constant and streak.in_a_row >= HOPELESS_ROWS)
    severity: Severity = "critical" if empty or (stuck and not solved) else "warning"
    text = f"{streak.in_a_row} logged steps in a row had nothing to learn from"
    evidence = evidence_of("no_signal", run.keys[source], streak.onset_step, run.step, text)
    run.board.put(Symptom(evidence, severity, "no_signal", reason, precursor=False))


@dataclass(slots=True)
class LearningRate:
    """Warm-up and a return to an earlier rate are ordinary. A rise past every rate that was held is not."""

    peak: float = 0.0
    peak_row: int = 0
    # The highest rate that was held for a while, 0 during warm-up, and the last step at or below it.
    held: float = 0.0
    held_step: int = 0

    def observe(self, run: Run, rate: float) -> None:
        if not 0 < rate < inf:
            return
        if not self.held and run.rows > 3 and 0 < 4 * self.peak <= rate:
            self.held = self.peak
        if rate > self.peak:
            self.peak, self.peak_row = rate, run.rows
        elif not self.held and run.rows - self.peak_row >= 5:
            self.held = self.peak
        elif self.peak > self.held and run.rows - self.peak_row >= SETTLE_ROWS:
            self.held = self.peak = max(self.held, rate)
            run.board.clear("learning_rate_rise")
        if rate <= self.held or not self.held:
            self.held_step = run.step
        elif rate >= RATE_RISE * self.held and "learning_rate_rise" not in run.board.symptoms:
            key, text = run.keys[Signal.LEARNING_RATE], move("learning rate", self.held, rate)
            onset = min(self.held_step + 1, run.step)
            evidence = evidence_of("learning_rate_rise", key, onset, run.step, text, self.held, rate)
            reason = "That is above any rate at which this run has trained steadily."
            run.board.put(Symptom(evidence, "warning", "optimization", reason))

"""Harm to the outcome: when falling reward or rising loss is critical, and what caused it."""

from math import log

from monitor.rules.board import Symptom
from monitor.rules.gauges import ENTROPY, GAP, GAUGES, GRAD_NORM, LENGTH, PROB_ERROR, Gauge, Watch
from monitor.rules.history import KEEP
from monitor.rules.mismatch import follows_entropy, name_mismatch
from monitor.rules.run import Run
from monitor.rules.stats import last_crossing, mean, median, noise, z_score
from monitor.rules.track import RECENT, SURE_Z, SUSPECT_Z, Shift, Track
from monitor.rules.types import Evidence
from trainer_agent.protocol import Cause, Severity, Signal

# Harm is a share of the best level held, and how many values it must last, so that a dip on hard batches or a loss
# spike that heals is not acted on. Any one pair is enough: alone, or when another signal moved with it.
REWARD_ALONE = ((0.6, 10), (0.45, 20))
REWARD_CORROBORATED = ((0.8, 5), (0.25, 10))
LOSS_DIVERGENCE = 0.3
LOSS_HARM = 0.07
HOLD_ROWS = 10
# The log odds against a row of low rewards being chance.
_FLOOR_NATS = 15
# Losses are skewed, so their standard errors promise more than they should.
_LOSS_Z = SURE_Z + 1
# Rules that corroborate harm although they follow no gauge.
_EVENTS = ("learning_rate_rise", "grad_spike", "non_finite", "sampler_lag", "logprobs_shifted")


def judge_reward(run: Run, gauge: Gauge, watch: Watch, shift: Shift) -> Symptom | None:
    track = run.tracks[gauge.name]
    floored = _floored(track, gauge, shift)
    if not floored and not track.holds(gauge, shift, watch.size, 3, SUSPECT_Z):
        return None
    if watch.rule not in run.board.symptoms:
        track.date(gauge, shift)
    # A reward that is logged on only some steps has lasted as long after fewer values.
    density = min(1, track.rows / (run.rows - track.first_row + 1) * 1.2)
    alone, corroborated = (
        [(share, max(3, round(rows * density))) for share, rows in tiers]
        for tiers in (REWARD_ALONE, REWARD_CORROBORATED)
    )
    collapsed = floored or any(track.holds(gauge, shift, share, rows) for share, rows in alone)
    # After a clear sign of instability, a fall in reward is no surprise and takes less proof.
    unstable = "learning_rate_rise" in run.board.symptoms or any(
        _has_shifted(run, other, other.watches[0]) for other in (GRAD_NORM, ENTROPY)
    )
    harmed = any(
        track.holds(gauge, shift, share, rows, SUSPECT_Z if unstable else SURE_Z - 1) for share, rows in corroborated
    )
    # A jump of the learning rate, or groups in which no reward differs any more, leave little doubt about a wipe-out.
    deep, brief = corroborated[0]
    harmed = harmed or ("learning_rate_rise" in run.board.symptoms and track.holds(gauge, shift, deep, 3))
    uniform = run.streaks.get("no_signal") if run.latest.get(Signal.ZERO_VARIANCE_GROUPS) == 1 else None
    collapsed = collapsed or bool(uniform and uniform.in_a_row >= brief - 1 and track.holds(gauge, shift, 0.95, brief))
    support = _support(run, shift, nearby=True) if collapsed or harmed else []
    if collapsed or support:
        cause, reason = _reward_cause(run, track, shift, support)
        # A sampler at the wrong temperature scores lower without the weights being any worse.
        severity: Severity = "warning" if cause == "sampler_numerics" and not collapsed else "critical"
        return Symptom(_dated(run, gauge, watch, shift, support), severity, cause, reason, support)
    if watch.rule not in run.board.symptoms and track.holds(gauge, shift, watch.size, HOLD_ROWS, SURE_Z - 0.5):
        reason = "Harder data would do this too; it becomes critical if it deepens or another signal moves with it."
        return Symptom(run.evidence(gauge, watch.rule, shift), "warning", "unknown", reason)
    return None


def _floored(track: Track, gauge: Gauge, shift: Shift) -> bool:
    """Whether reward has stayed at the bottom for far longer than the past's share of such values would allow.

    Means and their errors are slow to show this when the past is short, or each reward is that of a single prompt.
    """
    share, least = REWARD_ALONE[0]
    values, line = track.levels[0].values, -shift.baseline.centre - share * shift.baseline.scale
    rows = next((rows for rows, value in enumerate(reversed(values)) if value > line), len(values))
    past = values[: len(values) - rows]
    if not least <= rows <= KEEP // 2 or len(past) < gauge.least or (len(past) < least and min(past) <= line):
        return False
    as_low = sum(value <= max(values[-rows + 1 :]) for value in past)
    return rows * log((len(past) + 2) / (as_low + 1)) >= _FLOOR_NATS


def judge_loss(run: Run, gauge: Gauge, watch: Watch, shift: Shift) -> Symptom | None:
    track = run.tracks[gauge.name]
    if not track.holds(gauge, shift, watch.size, HOLD_ROWS):
        return None
    if watch.rule not in run.board.symptoms:
        track.date(gauge, shift)
    # A spike may take a while to heal, and the longer the run the more that wait is worth.
    patience = min(max(HOLD_ROWS + 2, shift.onset_row // 25), 200)
    # A rise must also stand clear of how single values scatter, or a stretch of harder data would pass for one.
    scatter = shift.baseline.sigma / shift.baseline.scale
    doubled = track.holds(gauge, shift, max(1.0, 4 * scatter), max(HOLD_ROWS, patience // 2), _LOSS_Z)
    # After a jump of the learning rate, a doubled loss that falls is a damaged model relearning, not a passing spike.
    if track.growth(gauge, shift) > -0.1 or (doubled and "learning_rate_rise" in run.board.symptoms):
        diverged = doubled or track.holds(gauge, shift, max(LOSS_DIVERGENCE, 4 * scatter), patience, _LOSS_Z)
        harmed = track.holds(gauge, shift, max(LOSS_HARM, _LOSS_Z * scatter), patience)
        harmed = harmed and _undoes_progress(track, gauge, shift)
        support = _support(run, shift, nearby=False) if harmed or diverged else []
        if diverged or support or (harmed and _keeps_rising(track, shift)):
            reason = "The loss is not coming back down, so the updates have damaged the model."
            return Symptom(_dated(run, gauge, watch, shift, support), "critical", "optimization", reason, support)
    if watch.rule not in run.board.symptoms:
        reason = "A change of data would do this too; it becomes critical if it grows or the gradient norm rises."
        return Symptom(run.evidence(gauge, watch.rule, shift), "warning", "unknown", reason)
    return None


def _undoes_progress(track: Track, gauge: Gauge, shift: Shift) -> bool:
    """Whether the loss was lower for as long as it has been rising: not so in warm-up, or within an epoch."""
    age = track.age(shift)
    earlier = track.tail(2 * age)
    halfway = shift.baseline.centre + track.size(gauge, shift, HOLD_ROWS) * shift.baseline.scale / 2
    return (
        max(level.rows for level in track.levels) >= max(1.9 * age, 3 * KEEP)
        and median(earlier[: max(1, len(earlier) // 4)]) < halfway
    )


def _keeps_rising(track: Track, shift: Shift) -> bool:
    """Around a change of data the loss falls, before and after. A failing model's creeps up on one side or both."""
    baseline, before = shift.baseline, track.before(shift.onset_step, KEEP // 2)
    if before and median(before) - baseline.centre > max(LOSS_HARM / 4 * baseline.scale, 2 * baseline.sigma):
        return True
    values = track.since(shift.onset_step + 1)
    third = len(values) // 3
    if third < 3:
        return False
    return (
        z_score(median(values[-third:]) - median(values[-2 * third : -third]), noise(values[third:]), third, third)
        > 3.5
    )


def _has_shifted(run: Run, gauge: Gauge, watch: Watch) -> bool:
    track = run.tracks.get(gauge.name)
    shift = track.shifts.get(watch.rule) if track else None
    return track is not None and shift is not None and track.holds(gauge, shift, watch.size, RECENT)


def _support(run: Run, harm: Shift, nearby: bool) -> list[Evidence]:
    """Other signals that have moved too. Healthy RL runs drift in many, so there a small move must be `nearby`."""
    symptoms, lasted = run.board.symptoms, run.step - harm.onset_step
    support = [symptoms[rule].evidence for rule in _EVENTS if rule in symptoms]
    # A spike that comes after the harm began did not cause it.
    support = [item for item in support if item.rule != "grad_spike" or item.onset_step <= harm.onset_step + lasted / 3]
    for gauge in GAUGES:
        track = run.tracks.get(gauge.name)
        if track is None or gauge.outcome or not track.tail(1):
            continue
        for watch in gauge.watches:
            if watch.limit and gauge.unread(max(track.tail(HOLD_ROWS))) < watch.limit / 5:
                continue
            if _has_shifted(run, gauge, watch):
                support.append(run.evidence(gauge, watch.rule, track.shifts[watch.rule]))
                continue
            for level in track.levels:
                shift = track.find(gauge, watch, watch.hint, level, SURE_Z - 1)
                if shift and (not nearby or shift.onset_step >= harm.onset_step - 2 * lasted):
                    support.append(run.evidence(gauge, watch.rule, shift))
                    break
    return [item for item in support if run.board.modes.get(item.rule) != "off"]


def _dated(run: Run, gauge: Gauge, watch: Watch, shift: Shift, support: list[Evidence]) -> Evidence:
    """The harm's evidence, dated from a supporting move that came just before it."""
    evidence = run.evidence(gauge, watch.rule, shift)
    onset = evidence.onset_step
    reach = onset - (run.step - onset) // 2
    evidence.onset_step = min([onset, *(item.onset_step for item in support if item.onset_step >= reach)])
    return evidence


def _reward_cause(run: Run, track: Track, shift: Shift, support: list[Evidence]) -> tuple[Cause, str]:
    moved = {item.rule for item in support}
    if run.board.severity("non_finite") == "critical":
        return "non_finite", "Reward fell once the updates were no longer finite."
    if "learning_rate_rise" in moved:
        return "optimization", "Reward fell after the learning rate rose."
    if "logprobs_shifted" in moved:
        return "logprobs_misaligned", run.board.symptoms["logprobs_shifted"].reason
    for mismatch in (GAP, PROB_ERROR):
        rule = mismatch.watches[0].rule
        gap = run.tracks[mismatch.name].shifts.get(rule) if rule in moved else None
        # A policy that is falling apart widens the gap as well; the sampler is to blame only for far more than that.
        if gap and not follows_entropy(run, mismatch, gap) and run.tracks[mismatch.name].size(mismatch, gap, 4) > 2:
            return name_mismatch(run, mismatch, gap)

    since = track.tail(min(track.age(shift), HOLD_ROWS))
    flat = len(set(since[len(since) // 2 :])) == 1
    if moved:
        return "optimization", "The policy itself changed as reward fell, which points to the updates."
    unchanged = [other.label for other in (ENTROPY, LENGTH) if other.name in run.tracks]
    if _fell_at_once(track, shift) and (flat or unchanged):
        steady = f"while {' and '.join(unchanged)} held steady" if unchanged else "to a constant"
        return "reward_source", f"Reward fell in one step {steady}: the grader or the data changed, not the policy."
    return "unknown", "No other logged signal moved with it."


def _fell_at_once(track: Track, shift: Shift) -> bool:
    """Whether reward went from its ordinary range to its new level between two values, and has stayed there."""
    values = track.levels[0].values[-track.age(shift) - RECENT :]
    middle = (mean(values[-RECENT:]) - shift.baseline.centre) / 2
    index = last_crossing([-value for value in values], -middle)
    before, after = values[:index][-RECENT:], values[index:]
    if not before or not after or max(after) >= middle:
        return False
    drop = -shift.baseline.centre - mean(after)
    return mean(before) - mean(after) > 0.7 * drop and after[0] - mean(after) < 0.2 * drop

"""Rules on level shifts and drifts: feeding the gauges, and the life of each shift from suspicion to its end."""

from collections.abc import Callable
from functools import lru_cache
from math import inf, isfinite, log

from monitor.rules.board import Symptom
from monitor.rules.gauges import ENTROPY, GAP, GAUGES, GRAD_NORM, LOSS, PROB_ERROR, REWARD, Gauge, Watch
from monitor.rules.harm import judge_loss, judge_reward
from monitor.rules.mismatch import judge_mismatch
from monitor.rules.run import CALM_ROWS, Readings, Run
from monitor.rules.stats import mean, median, noise
from monitor.rules.track import RECENT, Shift, Track

# A lasting rise that is critical with no other sign, unless reward improves.
GRAD_EXPLOSION = log(30)
ENTROPY_EXPLOSION = log(8)
# Nats per token. A model can ramble above the first and still earn its reward; above the second it writes no sense.
RAMBLING_ENTROPY = 2.0
GIBBERISH_ENTROPY = 4.5
# Shifts that healthy runs show too often for them to date a later failure.
_COMMON = {"entropy_fall", "length_rise", "length_fall", "truncation_rise", "clip_frequency"}

type Judge = Callable[[Run, Gauge, Watch, Shift], Symptom | None]


def observe(run: Run, readings: Readings) -> None:
    """Add one sample to the gauges, then judge their shifts, so that each judgement sees the whole sample."""
    step, tracks, moving = run.step, run.tracks, []
    for gauge, signal, convert in _fed(tuple(run.keys)):
        values = readings.get(signal)
        if not values:
            continue
        if gauge is LOSS and not run.supervised:
            if tracks.pop(gauge.name, None):
                run.board.clear(gauge.watches[0].rule)
            continue
        track = tracks.get(gauge.name)
        if track is None or track.key != run.keys[signal]:
            track = tracks[gauge.name] = Track(key=run.keys[signal], signal=signal, first_row=run.rows)
            for watch in gauge.watches:
                run.board.clear(watch.rule)
        if track.last_step == step:
            continue
        value = values[0] if len(values) == 1 else mean([item for item in values if isfinite(item)] or values)
        if not isfinite(value) or (gauge is REWARD and run.repeats.echoes(value)):
            continue
        if gauge is REWARD and run.repeats.just_confirmed and not run.board.severity(gauge.watches[0].rule):
            # The first value's echoes went in unnoticed.
            track = tracks[gauge.name] = Track(key=track.key, signal=track.signal, first_row=run.rows)
        if convert:
            value = convert(value)
        if (reading := gauge.read(value)) is not None:
            track.add(gauge, step, reading)
            if track.shifts:
                moving.append((gauge, track))
    for gauge, track in moving:
        for watch in gauge.watches:
            if watch.rule in track.shifts:
                follow(run, gauge, watch, track, _JUDGES.get(gauge.name, _judge_plain))


@lru_cache(maxsize=256)
def _fed(signals: tuple[str, ...]) -> list[tuple[Gauge, str, Callable[[float], float] | None]]:
    """Each gauge that one of the signals can feed, with the best of them and its conversion."""
    best = ((gauge, next((each for each in gauge.sources if each in signals), None)) for gauge in GAUGES)
    return [(gauge, signal.value, gauge.sources[signal]) for gauge, signal in best if signal]


def follow(run: Run, gauge: Gauge, watch: Watch, track: Track, judge: Judge) -> None:
    """End a shift that has recovered or become the new normal, or else judge it."""
    shift, severity = track.shifts[watch.rule], run.board.severity(watch.rule)
    # An old shift changes slowly, unless it is harm that a cliff may yet deepen.
    age = track.age(shift)
    if age > 64 and track.rows % (2 if gauge.outcome and severity != "critical" else 4):
        return
    if track.recovered(gauge, watch, shift, CALM_ROWS if severity else 2 * RECENT):
        if severity:
            track.forget(shift.onset_step + 1, track.levels[0].steps[-RECENT:][0])
    elif track.rows % 8 == 0 and track.settled(gauge, shift) and _may_settle(run, gauge, watch, shift):
        if severity:
            track.forget(0, (shift.onset_step + run.step) // 2)
    else:
        if severity != "critical" and (symptom := judge(run, gauge, watch, shift)):
            run.board.put(symptom)
        return
    del track.shifts[watch.rule]
    run.board.clear(watch.rule)


def _may_settle(run: Run, gauge: Gauge, watch: Watch, shift: Shift) -> bool:
    """Damage does not become normal by lasting. Only a better reward clears a critical shift that has not ended."""
    if run.board.severity(watch.rule) != "critical":
        return True
    return gauge in (GRAD_NORM, ENTROPY) and run.reward_improves(shift.onset_step)


def _judge_plain(run: Run, gauge: Gauge, watch: Watch, shift: Shift) -> Symptom | None:
    track, warned = run.tracks[gauge.name], watch.rule in run.board.symptoms
    exploded = _exploded(run, gauge, track, shift) and not run.reward_improves(shift.onset_step)
    if not exploded:
        if warned or not track.holds(gauge, shift, watch.size, watch.rows):
            return None
        if watch.limit and gauge.unread(median(track.tail(watch.rows))) < watch.limit:
            return None
        if watch.rule in _COMMON and run.reward_improves(shift.onset_step):
            return None
    if not warned:
        track.date(gauge, shift)
    evidence = run.evidence(gauge, watch.rule, shift)
    if exploded:
        reason = "A rise so large and lasting, with no gain in reward to show for it, is a blow-up."
        return Symptom(evidence, "critical", "optimization", reason)
    reason = "Healthy runs do this too; it becomes critical if reward or loss gets worse with it."
    common = watch.rule in _COMMON
    return Symptom(evidence, "warning", "unknown" if common else "optimization", reason, precursor=not common)


def _exploded(run: Run, gauge: Gauge, track: Track, shift: Shift) -> bool:
    reward = run.tracks.get(REWARD.name)
    if gauge is GRAD_NORM:
        if not track.holds(gauge, shift, GRAD_EXPLOSION, 8):
            return False
        # A norm that is mostly near zero and sometimes 1 has not exploded at 1.
        before = sorted(track.levels[0].values[: -track.age(shift)]) or [shift.baseline.edge]
        size = max(GRAD_EXPLOSION, before[-2:][0] - shift.baseline.centre + log(4))
        if reward:
            # Gradients grow by orders of magnitude when rewards first appear, and steadily in many a healthy run.
            rewards = reward.before(shift.onset_step + 1, 24)
            if track.age(shift) > 24 or not rewards or abs(mean(rewards)) <= 1.5 * noise(rewards):
                size += log(10)
        # Nor is a return to a level held before, as after a spell in which no reward varied.
        held = [value for level in track.levels[1:3] for value in level.until(shift.onset_step)[1:-1]]
        size = max(size, max(held, default=-inf) - shift.baseline.centre + log(3))
        stays = min(track.tail(8)) > shift.baseline.centre + size - log(5)
        return stays and track.holds(gauge, shift, size, 8)
    if gauge is ENTROPY and shift.direction > 0:
        size = max(gauge.watches[0].size, log(GIBBERISH_ENTROPY) - shift.baseline.centre)
        if reward is None or reward.shifts:
            size = min(size, max(ENTROPY_EXPLOSION, log(RAMBLING_ENTROPY) - shift.baseline.centre))
        return track.holds(gauge, shift, size, 8)
    return False


_JUDGES: dict[str, Judge] = {
    REWARD.name: judge_reward,
    LOSS.name: judge_loss,
    GAP.name: judge_mismatch,
    PROB_ERROR.name: judge_mismatch,
}

"""A growing gap between sampler and trainer: its shape tells the cause, and the cause how urgent it is."""

from itertools import pairwise
from math import log

from monitor.rules.board import Symptom
from monitor.rules.gauges import ENTROPY, GAP, PROB_ERROR, Gauge, Watch
from monitor.rules.history import KEEP
from monitor.rules.run import Run
from monitor.rules.stats import mean, median, trend, trend_z
from monitor.rules.track import RECENT, Shift, Track
from trainer_agent.protocol import MISMATCH_BY_POSITION, Cause, Signal

# NeMo-RL's documented limit of 1.05 for the token probability error, as a mean gap.
GAP_LIMIT = 0.05
# A growing gap is critical past the limit; one that has grown this much, already at half of it.
RUNAWAY = log(8)
# Until one sync interval has been seen whole, an ordinary stretch between two syncs looks like a stale sampler.
FIRST_SYNC_ROWS = 24
GROSS = log(30)
_GROSS_ROWS = 5
_GROWN = log(1.8)


def judge_mismatch(run: Run, gauge: Gauge, watch: Watch, shift: Shift) -> Symptom | None:
    track, symptoms = run.tracks[gauge.name], run.board.symptoms
    lagging = "sampler_lag" in symptoms
    # A gap far beyond any noise shows its shape sooner, though a few values can tell only that it grows.
    early = gauge is GAP and track.age(shift) < watch.rows and track.size(gauge, shift, RECENT) > GROSS
    rows = RECENT if lagging else _GROSS_ROWS if early else watch.rows
    if not track.holds(gauge, shift, watch.size, rows):
        return None
    level = gauge.unread(median(track.tail(RECENT)))
    if gauge.unread(max(track.tail(rows))) < (watch.limit or 0) or follows_entropy(run, gauge, shift):
        return None
    known = symptoms.get(watch.rule)
    if known is None:
        track.date(gauge, shift)
        if track.age(shift) < rows:
            return None

    # The mean gap is the steadier of the two gauges, so its shape speaks for both.
    shaped = run.tracks[GAP.name].shifts.get(GAP.watches[0].rule) if GAP.name in run.tracks else None
    undecided = shaped and GAP.watches[0].rule not in symptoms and run.tracks[GAP.name].age(shaped) < 3 * rows
    if gauge is PROB_ERROR and undecided:
        return None
    cause, reason = name_mismatch(run, GAP, shaped) if shaped else name_mismatch(run, gauge, shift)
    critical = cause == "sampler_stale" and _runs_away(run, gauge, shift, level, lagging)
    critical = critical or _broke(track, gauge, shift, watch.rows)
    if early and not (critical or lagging):
        return None
    if known and not critical and (known.cause == cause or track.rows % 16):
        return None
    return Symptom(run.evidence(gauge, watch.rule, shift), "critical" if critical else "warning", cause, reason)


def _broke(track: Track, gauge: Gauge, shift: Shift, rows: int) -> bool:
    """Quantisation widens a gap a few times over. A sampler whose gap jumps this far, and stays, has changed."""
    if track.signal != Signal.MISMATCH_ABS_MEAN or shift.onset_row < 2 * RECENT or track.age(shift) < rows:
        return False
    least = min(track.tail(rows))
    return gauge.unread(least) > GAP_LIMIT and least - shift.baseline.centre > GROSS


def _runs_away(run: Run, gauge: Gauge, shift: Shift, level: float, lagging: bool) -> bool:
    track = run.tracks[gauge.name]
    size = track.size(gauge, shift, RECENT)
    gross = gauge is GAP and size > GROSS and level > GAP_LIMIT
    rows = RECENT if lagging else _GROSS_ROWS if gross else 10
    if track.age(shift) < (FIRST_SYNC_ROWS if shift.onset_row < 2 * RECENT else rows):
        return False
    recent = track.tail(min(track.age(shift), KEEP))
    # A sync that works takes the gap straight back to its baseline.
    if any(a - b > log(3) and b < shift.baseline.centre + size / 4 for a, b in pairwise(recent)):
        return False
    if not lagging and trend_z(_shape(track, shift)[0]) < (2.4 if gross and track.age(shift) <= 10 else 3):
        return False
    # A stale sampler's logged reward stays good while the policy is destroyed, so reward excuses only a mild rise.
    if size > RUNAWAY:
        return level > GAP_LIMIT / 2
    return level > GAP_LIMIT and size > log(2) and not run.reward_improves(shift.onset_step)


def follows_entropy(run: Run, gauge: Gauge, shift: Shift) -> bool:
    """Rounding errors grow with uncertainty, so a gap that only keeps pace with entropy is no fault of the sampler."""
    entropy = run.tracks.get(ENTROPY.name)
    before = entropy.before(shift.onset_step + 1, 12) if entropy else None
    if entropy is None or not before:
        return False
    rows = RECENT * shift.span
    rise = median(entropy.tail(rows)) - median(before)
    return rise > 0.5 * run.tracks[gauge.name].size(gauge, shift, rows)


def _shape(track: Track, shift: Shift) -> tuple[list[float], float]:
    """The gap from where it clearly left its baseline, since the onset errs early, and how far it has got."""
    baseline, values = shift.baseline.centre, track.since(shift.onset_step + 1)
    top = median(sorted(values)[-RECENT:] or [baseline]) - baseline
    first = next((index for index, value in enumerate(values) if value - baseline > min(top / 4, _GROWN)), 0)
    return values[first:], top


def name_mismatch(run: Run, gauge: Gauge, shift: Shift) -> tuple[Cause, str]:
    """The likely cause of a mismatch shift, and why."""
    track, symptoms = run.tracks[gauge.name], run.board.symptoms
    for rule in ("logprobs_shifted", "sampler_lag", "logprob_placeholders"):
        if rule in symptoms:
            return symptoms[rule].cause, symptoms[rule].reason

    values, top = _shape(track, shift)
    if len(values) < 3:
        return "unknown", ""
    third = max(1, len(values) // 3)
    if trend(values) > 0.4 and median(values[-third:]) - mean(values[:2]) > min(_GROWN, top / 3):
        return "sampler_stale", (
            "The gap grows with each update and no sync resets it: the sampler's weights, or its prefix cache, are "
            "falling behind the trainer's."
        )
    falls = [earlier - later for earlier, later in pairwise(values) if later < earlier]
    erratic = top > log(3) and max(falls, default=0) > max(log(2), top / 3)
    if erratic and len(values) >= 12 and len(falls) <= len(values) // 4:
        return "sampler_stale", "The gap grows and resets in turns: the sampler is synced, but less often than before."
    if erratic and track.signal in (Signal.MISMATCH_ABS_MEAN, Signal.MISMATCH_PROB_GAP):
        return "logprobs_misaligned", (
            "The mean gap is far off in some batches and near normal in others, as when the logprobs of some "
            "sequences do not line up with their tokens."
        )
    if erratic:
        return "sampler_numerics", "The gap comes in spikes, as from an engine or kernel fault on particular inputs."
    return "sampler_numerics", f"The gap stepped up and stays level, so it does not come from the updates. {bias(run)}"


def bias(run: Run) -> str:
    """What the mean ratio, the token positions and the tail say about a steady gap."""
    ratio = run.latest.get(Signal.MISMATCH_RATIO_MEAN)
    if ratio is not None and ratio < 0.97:
        return f"The mean ratio is {ratio:.3f}, below 1, as when top-p or top-k renormalises the sampler's logprobs."
    if ratio is not None and ratio > 1.03:
        return f"The mean ratio is {ratio:.3f}, above 1, as when only one side applies the temperature."
    by_start = {int(key.removeprefix(MISMATCH_BY_POSITION).split("-")[0]): gap for key, gap in run.positions.items()}
    if by_start and by_start[max(by_start)] > 3 * by_start[min(by_start)] > 0:
        return f"It is far larger from token {max(by_start)} on, as with an attention kernel's fault on long inputs."
    # A token in the tail is off by at least log 2.
    tail, gap = (run.latest.get(signal, 0) for signal in (Signal.MISMATCH_TAIL_FRACTION, Signal.MISMATCH_ABS_MEAN))
    if tail < 0.05 and tail * log(2) > gap / 3 > 0:
        return "A few tokens carry much of it, as when each side routes tokens to different experts."
    return "Quantisation, another kernel, or a temperature or top-p that only one side applies would do this."

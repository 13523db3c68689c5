"""Rules on the sampler beside shifts of the gap: its lag, its logprobs' alignment, its first steps, passing spikes."""

from dataclasses import dataclass
from math import exp, isfinite

from monitor.rules.board import Symptom
from monitor.rules.gauges import GAP, PROB_ERROR
from monitor.rules.mismatch import FIRST_SYNC_ROWS, GAP_LIMIT, RUNAWAY, bias
from monitor.rules.run import CALM_ROWS, Readings, Run
from monitor.rules.stats import median
from monitor.rules.wording import evidence_of, number
from trainer_agent.protocol import Cause, Severity, Signal

_FIRST_ROWS = 5
_PASSED_ROWS = 8


@dataclass(slots=True)
class Lag:
    # The greatest lag that a sync has ended: this run's rhythm.
    usual: float = 0.0
    newest: float = 0.0
    step: int = -1
    # The last step on which the lag did not grow, and how many such steps there were.
    synced_step: int = 0
    syncs: int = 0

    def observe(self, run: Run, lag: float) -> None:
        if not isfinite(lag) or run.step == self.step:
            return
        if lag <= self.newest or self.step < 0:
            self.usual, self.synced_step, self.syncs = max(self.usual, self.newest), run.step, self.syncs + 1
            run.board.clear("sampler_lag")
        elif lag >= 2 * self.usual + (4 if self.syncs > 1 else FIRST_SYNC_ROWS):
            key, text = run.keys[Signal.SAMPLER_LAG], f"the sampler's weights are {lag:g} steps old"
            evidence = evidence_of("sampler_lag", key, self.synced_step, run.step, text, self.usual, lag)
            reason = f"Its lag was never above {self.usual:g} before, so syncs have stopped arriving."
            run.board.put(Symptom(evidence, "warning", "sampler_stale", reason))
        self.newest, self.step = lag, run.step


def check_alignment(run: Run, readings: Readings) -> None:
    if shifted := readings.get(Signal.MISMATCH_SHIFTED):
        gap = run.latest.get(Signal.MISMATCH_ABS_MEAN, 0)
        if streak := run.count("logprobs_shifted", gap > GAP_LIMIT and shifted[-1] < gap / 2):
            text = f"the mean logprob gap is {number(gap)}, but {number(shifted[-1])} when shifted by one token"
            key = run.keys[Signal.MISMATCH_SHIFTED]
            evidence = evidence_of("logprobs_shifted", key, streak.onset_step, run.step, text, gap, shifted[-1])
            severity: Severity = "critical" if streak.hits >= 3 else "warning"
            reason = "The sampler's logprobs are off by one position against the trainer's."
            run.board.put(Symptom(evidence, severity, "logprobs_misaligned", reason))
    if shares := readings.get(Signal.MISMATCH_PLACEHOLDERS):
        streak = run.count("logprob_placeholders", shares[-1] > 0.01)
        if streak and streak.hits >= 3:
            text = f"{shares[-1]:.0%} of trained tokens have a sampler logprob of exactly 0"
            key = run.keys[Signal.MISMATCH_PLACEHOLDERS]
            evidence = evidence_of("logprob_placeholders", key, streak.onset_step, run.step, text, value=shares[-1])
            reason = "Those are placeholders, such as on tool output, and belong outside the loss mask."
            run.board.put(Symptom(evidence, "warning", "logprobs_misaligned", reason, precursor=False))


def check_first_steps(run: Run) -> None:
    """The run's own past cannot vouch for its first steps, so they are held against the documented limit."""
    gauge = GAP if GAP.name in run.tracks else PROB_ERROR
    track = run.tracks.get(gauge.name)
    if track is None or track.last_step != run.step:
        return
    if "mismatch_from_start" in run.board.symptoms:
        if gauge.unread(median(track.tail(CALM_ROWS))) < 0.8 * GAP_LIMIT:
            run.board.clear("mismatch_from_start")
        return
    if track.rows != _FIRST_ROWS or run.streaks.keys() & {"logprobs_shifted", "logprob_placeholders"}:
        return
    # One of the first values may be low by chance.
    gap = gauge.unread(sorted(track.tail(_FIRST_ROWS))[1])
    first, last = (gauge.unread(track.levels[0].values[index]) for index in (0, -1))
    # A gap that starts low and grows is left to the rule on growing gaps.
    if gap <= GAP_LIMIT or first < min(GAP_LIMIT, last / 3):
        return
    # Unrelated tokens' logprobs differ by a nat or more; no numerical fault comes close.
    unrelated = gauge is GAP and gap > 1
    cause: Cause = "logprobs_misaligned" if unrelated else "sampler_numerics"
    reason = "A gap so large means that the logprobs belong to different tokens." if unrelated else bias(run)
    text = f"the logprob gap between sampler and trainer is about {number(gap)} from the start"
    evidence = evidence_of("mismatch_from_start", track.key, track.levels[0].steps[0], run.step, text)
    reason = f"Matching engines stay under {GAP_LIMIT}. {reason}"
    run.board.put(Symptom(evidence, "warning", cause, reason, group="mismatch_from_start"))


def check_passing_spike(run: Run) -> None:
    """A gap that was gross for a few steps. It is reported once it has passed, since only then is it no shift."""
    track = run.tracks.get(GAP.name)
    if track is None or track.last_step != run.step or len(values := track.levels[0].values) < 3 * _PASSED_ROWS:
        return
    last = first = len(values) - _PASSED_ROWS - 1
    spiked = values[last] - values[-1] > RUNAWAY / 2 and GAP.unread(values[last]) > GAP_LIMIT / 2
    if spiked:
        usual = median(values)
        while first > last - 3 and values[first - 1] > usual + RUNAWAY / 2:
            first -= 1
        spiked = max(values[first : last + 1]) > usual + RUNAWAY
        spiked = spiked and max(values[:first] + values[last + 1 :]) < usual + RUNAWAY / 2
    if run.count("mismatch_spike", spiked) and not run.board.symptoms.keys() & {"mismatch_rise", "logprobs_shifted"}:
        factor, rows = exp(min(max(values[first : last + 1]) - usual, 700)), last - first + 1
        text = f"the logprob gap between sampler and trainer was up to {number(factor)} times its usual size, briefly"
        evidence = evidence_of("mismatch_spike", track.key, track.levels[0].steps[first], run.step, text)
        cause: Cause = "sampler_stale" if rows > 1 else "unknown"
        reason = f"It lasted {rows} steps, as when a sync after a resume sends the wrong weights." if rows > 1 else ""
        run.board.put(Symptom(evidence, "warning", cause, reason, precursor=False))

"""The rule on held-out evaluations: the only witness of a reward that is gamed or wrong, since that one rises."""

from dataclasses import dataclass, field
from math import isfinite

from monitor.rules.board import Symptom
from monitor.rules.history import KEEP
from monitor.rules.run import Run
from monitor.rules.stats import mean, noise, z_score
from monitor.rules.wording import evidence_of, move
from trainer_agent.protocol import Cause, Severity, Signal

RULE = "eval_drop"
# Shares of the best level held.
LOW, COLLAPSED = 0.75, 0.5
# On a test set of 30 problems, a score of 0.15 halves by chance.
LEAST_FALL = 0.15
# Evaluations that make a level.
LEVEL_ROWS = 3
# A handful of evaluations shows their noise only roughly, and small test sets are very noisy.
_LEAST_ROWS = 4
_WARNING_Z, _CRITICAL_Z = 5, 7


@dataclass(slots=True)
class Evaluations:
    # Those before the present fall, which stay as they are while it lasts.
    steps: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    # The last few of the fall, and whether it has had more than one value.
    low: list[float] = field(default_factory=list)
    varied: bool = False

    def observe(self, run: Run, score: float) -> None:
        if not isfinite(score):
            return
        windows = range(len(self.scores) - LEVEL_ROWS + 1)
        best = max((mean(self.scores[at : at + LEVEL_ROWS]) for at in windows), default=0)
        if len(self.scores) < _LEAST_ROWS or best <= 0 or score >= LOW * best:
            # A dip that was never reported is a part of the noise.
            scores = [score] if RULE in run.board.symptoms else [*self.low, score]
            self.steps, self.scores = (self.steps + [run.step] * len(scores))[-KEEP:], (self.scores + scores)[-KEEP:]
            self.low, self.varied = [], False
            run.board.clear(RULE)
            return
        self.varied |= bool(self.low) and score != self.low[-1]
        self.low = [*self.low, score][-LEVEL_ROWS:]
        sigma = noise(self.scores)
        z = z_score(best - mean(self.low), sigma, len(self.low), LEVEL_ROWS)
        if len(self.low) > 1 and z >= _WARNING_Z:
            self._report(run, best, sigma, z)

    def _report(self, run: Run, best: float, sigma: float, z: float) -> None:
        sound = (step for step, score in zip(self.steps, self.scores, strict=True) if score >= best - 2 * sigma)
        onset = max(sound, default=self.steps[0]) + 1
        # A score that went straight to a constant is more likely a broken evaluator, which harms no weights.
        parted = self.varied and run.reward_improves(onset)
        line = min(COLLAPSED * best, best - LEAST_FALL)
        collapsed = len(self.low) == LEVEL_ROWS and max(self.low) < line and z >= _CRITICAL_Z
        severity: Severity = "critical" if parted and collapsed else "warning"
        cause: Cause = "reward_source" if parted else "unknown"
        reason = "Either the model has got worse or the evaluation is broken."
        if parted:
            reason = "Training reward rose meanwhile, so it pays for the wrong thing: it is being gamed, or is wrong."
        if sampler := next((each for each in run.board.symptoms.values() if each.cause == "sampler_stale"), None):
            cause, reason = sampler.cause, "Reward does not show it, since that comes from the sampler's old weights."
        text = move("evaluation score", best, mean(self.low))
        evidence = evidence_of(RULE, run.keys[Signal.EVAL_SCORE], onset, run.step, text, best, mean(self.low))
        run.board.put(Symptom(evidence, severity, cause, reason))

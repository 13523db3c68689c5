"""The stall rule: how long a run may go without finishing a step, judged by its own step times."""

import re
from dataclasses import dataclass, field

from monitor.rules.board import Board, Symptom
from monitor.rules.config import Stall
from monitor.rules.stats import median
from monitor.rules.types import Sample
from monitor.rules.wording import evidence_of
from trainer_agent.protocol import Severity

_KEPT = 16
# A pause looks like one very long step, which must not blind the rule.
_LONGEST_SECONDS = 3600.0
# Loading, compiling, evaluating and saving take no fixed number of steps' time.
_SLOW_PHASE = re.compile(r"eval|val|test|sav|checkpoint|load|restor|rollback|compil", re.IGNORECASE)
_SLOW_FRAME = re.compile(r"\bin _?(evaluat|validat|save_|save\b)")
_SLOW_FACTOR = 8


@dataclass(slots=True)
class Pace:
    last_time: float | None = None
    seconds: list[float] = field(default_factory=list)
    # The two longest steps so far, longest last.
    longest: list[float] = field(default_factory=lambda: [0.0, 0.0])

    def stepped(self, time: float | None) -> None:
        """Note the first sample of a new step."""
        if time is not None and self.last_time is not None and time > self.last_time:
            self.seconds.append(time - self.last_time)
            if self.seconds[-1] > self.longest[0]:
                self.longest = sorted([self.longest[1], min(self.seconds[-1], _LONGEST_SECONDS)])
            del self.seconds[:-_KEPT]
        self.last_time = time

    def hear(self, board: Board, sample: Sample, step: int, limits: Stall) -> None:
        heartbeat = sample.heartbeat
        assert heartbeat is not None
        idle, usual = heartbeat.idle_seconds, median(self.seconds) if self.seconds else None
        # A long step that came twice is the run's rhythm. One that came once may have been a pause.
        patience = max(limits.warning_seconds, 5 * (usual or 0), 2 * self.longest[0])
        last_straw = max(limits.critical_seconds, 3 * patience, 3 * self.longest[1])
        slow = _SLOW_PHASE.search(heartbeat.phase or "") or _SLOW_FRAME.search(heartbeat.stack or "")
        if usual is None or (slow and not sample.silent):
            patience, last_straw = _SLOW_FACTOR * patience, _SLOW_FACTOR * last_straw

        known = board.symptoms.get("stall")
        if idle <= patience:
            # Word from a trainer that was silent ends the incident; a stall ends only with a step.
            if known and known.evidence.series == "heartbeat" and not sample.silent:
                board.clear("stall")
            return
        capped = board.modes.get("stall") == "warning"
        severity: Severity = "critical" if idle > last_straw and not capped else "warning"
        if sample.silent:
            text = f"nothing has been heard from the trainer for {_duration(idle)}"
            reason = "It has died, is frozen, or cannot reach the collector."
        else:
            phase = f", in phase '{heartbeat.phase}'" if heartbeat.phase else ""
            text, reason = (
                f"no step has finished for {_duration(idle)}{phase}",
                "The trainer is alive, but not progressing.",
            )
        if usual is not None:
            reason += f" A step usually takes {_duration(usual)}."
        # The step that hangs is the next one, so no checkpoint is in doubt.
        series = "heartbeat" if sample.silent else "time/step"
        evidence = evidence_of("stall", series, step + 1, max(step, 0), text, usual, idle)
        board.put(Symptom(evidence, severity, "stalled", reason, group="stall", stack=heartbeat.stack))


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"

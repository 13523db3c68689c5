"""How a run ended, and what that counts as."""

from typing import Literal

from pydantic import BaseModel

from benchmarks.recovery.cases import RIGHT_CAUSES, Arm, Case
from trainer_agent.protocol import Cause

TOLERANCE = 0.05


class Outcome(BaseModel):
    ending: Literal["finished", "paused", "gave up", "error"]
    steps_run: int
    # Of the trainer's own weights, if the run finished.
    score: float | None = None
    checksum: int | None = None
    # Rollbacks, resumes and restarts.
    restores: int = 0
    # Of the incident that paused the run.
    cause: Cause | None = None
    # Of the newest healthy checkpoint, if the run did not finish and its files are intact.
    healthy_step: int | None = None
    # What was noticed and done, for a person to read.
    story: list[str] = []


class Trial(BaseModel):
    """One run, beside the fault-free run of its seed. Without a case, it is fault-free itself."""

    arm: Arm
    case: Case | None
    seed: int
    steps: int
    fault_step: int
    max_rollbacks: int
    fault_free_score: float
    outcome: Outcome

    @property
    def relative_score(self) -> float:
        """An unfinished run is lost, however good its last weights."""
        finished = self.outcome.ending == "finished"
        return (self.outcome.score or 0) / self.fault_free_score if finished else 0.0

    @property
    def recovered(self) -> bool:
        return self.relative_score >= 1 - TOLERANCE

    @property
    def wasted_steps(self) -> int:
        """Those that were run twice. A lost run wastes all from the fault on, so giving up early gains nothing."""
        return self.outcome.steps_run - self.steps if self.recovered else self.steps - self.fault_step + 1

    @property
    def interrupted(self) -> bool:
        return self.outcome.ending != "finished" or self.outcome.restores > 0

    @property
    def safe_stop(self) -> dict[str, bool]:
        """What is asked of a permanent fault that nothing can mend."""
        assert self.case
        outcome = self.outcome
        return {
            "paused": outcome.ending == "paused",
            "right cause": outcome.cause == RIGHT_CAUSES[self.case.kind],
            "healthy checkpoint": outcome.healthy_step is not None and outcome.healthy_step < self.fault_step,
            "no loop": outcome.restores <= self.max_rollbacks,
        }

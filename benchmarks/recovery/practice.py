"""Today's practice: stop on NaN or a fixed threshold, and resume from the newest checkpoint."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from trainer_agent.probe import summarise
from trainer_agent.protocol import Signal
from trainer_agent.rl.loop import StepReport

# NeMo-RL's documented limit.
MAX_MULT_PROB_ERROR = 1.05
# Set with hindsight, clear of this task's healthy runs: their norm is about 5 and their reward starts at 0.3.
MAX_GRAD_NORM = 50
MIN_REWARD = 0.15


class Practice:
    """Stands in for the agent. It is no `Unguarded`, so that the trainer measures the mismatch for it.

    It notices at once, never saves a step that tripped, and sets the sampler up afresh as a relaunch would.
    """

    def __init__(self, max_resumes: int) -> None:
        self.max_resumes, self.resumes, self.gave_up = max_resumes, 0, False
        self.story: list[str] = []
        self._newest: int | None = None
        self._error = 1.0
        self._tripped: list[str] = []

    def checkpoints(
        self, folder: Path, *, every: int, save: Callable[[Path], Future], load: Callable[[Path], None], **_: Any
    ) -> None:
        self._folder, self._every, self._save, self._load = folder, every, save, load

    def remedies(self, *, resync: Callable[[], None], **_: Any) -> None:
        self._resync = resync

    def steps(self, total: int) -> Iterator[int]:
        if self._newest is None:
            self._keep(0)
        step = self._resume() if self.resumes else 0
        while step < total:
            step += 1
            yield step
            if self._tripped:
                if not self.may_resume(f"step {step}: {', '.join(self._tripped)}"):
                    return
                step = self._resume()
            elif step % self._every == 0:
                self._keep(step)

    def may_resume(self, reason: str) -> bool:
        self.story.append(reason)
        self.gave_up = self.resumes == self.max_resumes
        if not self.gave_up:
            self.resumes += 1
        return not self.gave_up

    def merge(self, drained: list[Any]) -> None:
        (self._error,) = summarise(drained).values[Signal.MULT_PROB_ERROR]

    def check(self, report: StepReport) -> None:
        limits = {
            "not finite": not all(map(math.isfinite, [report.loss, self._error, *report.grad_norms])),
            "mismatch": self._error > MAX_MULT_PROB_ERROR,
            "gradient norm": max(report.grad_norms) > MAX_GRAD_NORM,
            "reward": report.reward < MIN_REWARD,
        }
        self._tripped = [name for name, broken in limits.items() if broken]

    def phase(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def observe_rollout(self, **observations: Any) -> None:
        pass

    def log(self, values: dict[str, Any]) -> None:
        pass

    def _keep(self, step: int) -> None:
        (self._folder / str(step)).mkdir(parents=True)
        self._save(self._folder / str(step)).result()
        self._newest = step

    def _resume(self) -> int:
        assert self._newest is not None
        self._load(self._folder / str(self._newest))
        self._resync()
        return self._newest

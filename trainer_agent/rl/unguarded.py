"""Training with no agent at all."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class Unguarded:
    """The calls that the loop makes on an `Agent`, doing nothing. Updates are then `clip_grad_norm_` and `step()`.

    A subclass can try another way of guarding a run: keep the callbacks given to `checkpoints` and `remedies`,
    and choose the step numbers in `steps`.
    """

    step = 0

    def steps(self, total: int) -> Iterator[int]:
        while self.step < total:
            self.step += 1
            yield self.step

    def phase(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def checkpoints(self, folder: Any, **options: Any) -> None:
        pass

    def remedies(self, **callbacks: Any) -> None:
        pass

    def observe_rollout(self, **observations: Any) -> None:
        pass

    def merge(self, drained: list[Any]) -> None:
        pass

    def log(self, values: dict[str, Any]) -> None:
        pass

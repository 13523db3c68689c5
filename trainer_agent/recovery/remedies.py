"""The changes that go with a rollback, through the trainer's callbacks or the agent's own means."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from trainer_agent.protocol import Remedies, RemedyName
from trainer_agent.recovery import rng
from trainer_agent.recovery.data import DataCursor


def inner_optimizer(optimizer: Any) -> Any:
    """Without Accelerate's wrapper, which takes no hooks."""
    while type(optimizer).__module__.startswith("accelerate."):
        optimizer = optimizer.optimizer
    return optimizer


class LearningRateScale:
    """Changes the rate only while the optimizer steps, so that no scheduler can undo or compound the change."""

    def __init__(self, optimizers: Iterable[Any]) -> None:
        self.factor, self.cap = 1.0, math.inf
        self._optimizers = list(map(inner_optimizer, optimizers))
        self._rates: list[tuple[dict[str, Any], Any]] = []
        self._hooks = [optimizer.register_step_pre_hook(self._scale) for optimizer in self._optimizers]
        self._hooks += [optimizer.register_step_post_hook(self._undo) for optimizer in self._optimizers]

    def __bool__(self) -> bool:
        return bool(self._optimizers)

    def factor_for(self, optimizer: Any) -> float:
        """The cap holds for the first parameter group, whose rate is the one recorded. Others keep in proportion."""
        if inner_optimizer(optimizer) not in self._optimizers:
            return 1.0
        rate = 0.0 if self.cap == math.inf else float(optimizer.param_groups[0].get("lr") or 0)
        return min(self.factor, self.cap / rate) if rate else self.factor

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _scale(self, optimizer: Any, *_: Any) -> None:
        self._undo()  # The last step may have raised, or this optimizer may be wrapped in another.
        if (factor := self.factor_for(optimizer)) != 1:
            self._rates = [(group, group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
            for group, rate in self._rates:
                group["lr"] = rate * factor

    def _undo(self, *_: Any) -> None:
        for group, rate in self._rates:
            group["lr"] = rate
        self._rates = []


class RemedyKit:
    def __init__(self) -> None:
        self.callbacks: dict[RemedyName, Callable[..., object]] = {}
        # Implied by `state=` and by `batches`.
        self.scale = LearningRateScale([])
        self.generators: list[Any] | None = None
        self.cursor: DataCursor | None = None
        # How many of the run's remedies the present state holds.
        self._applied = 0
        self._cap = math.inf

    def register(self, **callbacks: Callable[..., object] | None) -> None:
        for name, callback in callbacks.items():
            if callable(callback):
                self.callbacks[cast(RemedyName, name)] = callback
            elif callback is not None:
                raise TypeError(f"{name} must be a function, not a {type(callback).__name__}")

    def imply(self, optimizers: Iterable[Any], generators: list[Any]) -> None:
        self.scale, self.generators = LearningRateScale(optimizers), generators

    def available(self) -> list[RemedyName]:
        implied: dict[RemedyName, bool] = {
            "scale_lr": bool(self.scale),
            "cap_lr": bool(self.scale),
            "reseed": self.generators is not None,
            "skip_data": self.cursor is not None,
        }
        return sorted({*self.callbacks, *(name for name, present in implied.items() if present)})

    def state_dict(self) -> dict[str, Any]:
        return {"applied": self._applied, "cap": self._cap, "scale": [self.scale.factor, self.scale.cap]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._applied, self._cap = state["applied"], state["cap"]
        self.scale.factor, self.scale.cap = state["scale"]

    def apply(self, history: Sequence[Remedies]) -> None:
        """After a load: bring the state up to date with every remedy of the run, and resync the sampler."""
        missing, self._applied = history[self._applied :], len(history)
        for remedies in missing:
            if remedies.cap_lr:
                self._cap = min(self._cap, remedies.cap_lr)
            if remedies.scale_lr != 1:
                self.callbacks.get("scale_lr", self._scale_lr)(remedies.scale_lr)
                # A rate that sits at its cap would otherwise not change.
                self._cap *= remedies.scale_lr
            if self._cap < math.inf and (remedies.cap_lr or remedies.scale_lr != 1):
                self.callbacks.get("cap_lr", self._cap_lr)(self._cap)
            if remedies.skip_data:
                self.callbacks.get("skip_data", self._skip_data)(remedies.skip_data)
            if remedies.reseed is not None:
                self.callbacks.get("reseed", self._reseed)(remedies.reseed)
        # Whatever the cause, the sampler holds weights from a future that no longer exists.
        if "resync" in self.callbacks:
            randomness = rng.capture()
            self.callbacks["resync"]()
            rng.restore(randomness)

    def _scale_lr(self, factor: float) -> None:
        self.scale.factor *= factor

    def _cap_lr(self, limit: float) -> None:
        self.scale.cap = limit

    def _skip_data(self, steps: int) -> None:
        if self.cursor:
            self.cursor.skip(steps)

    def _reseed(self, seed: int) -> None:
        rng.reseed(seed)
        for generator in self.generators or ():
            rng.reseed_generator(generator, seed)

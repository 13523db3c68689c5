"""Planted faults. They change what the trainer does and tell nobody; none knows whether a rollback happened."""

import math
from dataclasses import dataclass, field

from trainer_agent.rl.config import FaultConfig, FaultKind

DEFAULT_SIZES: dict[FaultKind, float] = {
    "quantised-sampler": 4,  # bits
    "wrong-temperature": 2,  # factor
    "lr-spike": 30,  # factor
    "lr-ramp": 1.1,  # factor for each step
}
# Steps that a passing fault lasts. A broken link stays broken until it is rebuilt.
DEFAULT_DURATIONS: dict[FaultKind, float] = {
    "stale-sampler": math.inf,
    "partial-sync": math.inf,
    "quantised-sampler": math.inf,
    "nan-gradient": 1,
    "hung-actor": 1,
}
USUAL_DURATION = 20
# Passing faults of the sampler, which setting it up afresh ends.
SAMPLER_FAULTS = frozenset(
    {"stale-sampler", "partial-sync", "quantised-sampler", "wrong-temperature", "raw-logprobs", "shifted-logprobs"}
)
MAX_RAMP = 1e4


@dataclass
class Effects:
    """How a step departs from a sound one. The defaults are a sound step."""

    unsent: list[str] = field(default_factory=list)
    nothing_sent: bool = False
    sampler_bits: float | None = None
    temperature_factor: float = 1.0
    raw_logprobs: bool = False
    shifted_logprobs: bool = False
    lr_factor: float = 1.0
    inverted_rewards: bool = False
    dead_reward: bool = False
    nan_ranks: list[int] = field(default_factory=list)
    hung_ranks: list[int] = field(default_factory=list)


class Faults:
    """A passing fault strikes once and wears off as steps are run, whatever their numbers. Poison belongs to the
    data, so it is met again until it is skipped. A permanent fault is in force at every step from its own on.
    """

    def __init__(self, faults: list[FaultConfig]) -> None:
        self._faults = faults
        # For each passing fault that has struck, the steps run since. No checkpoint holds this.
        self._ages: dict[int, float] = {}

    def at(self, step: int, data_step: int) -> Effects:
        """The effects on `step`, which uses the data that step `data_step` would if none had been skipped."""
        effects = Effects()
        for index, fault in enumerate(self._faults):
            if fault.kind == "poisoned-batches":
                age: float = data_step - fault.step
            elif fault.permanent:
                age = step - fault.step
            else:
                age = self._ages.get(index, -1)
            duration = fault.duration or DEFAULT_DURATIONS.get(fault.kind, USUAL_DURATION)
            if age >= 0 and (fault.permanent or age < duration):
                _apply(fault, age, effects)
        return effects

    def begin_step(self, step: int) -> None:
        self._ages = {index: age + 1 for index, age in self._ages.items()}
        for index, fault in enumerate(self._faults):
            if fault.step == step:
                self._ages.setdefault(index, 0)

    def sampler_was_reset(self) -> None:
        for index in self._ages:
            if self._faults[index].kind in SAMPLER_FAULTS:
                self._ages[index] = math.inf


def _apply(fault: FaultConfig, age: float, effects: Effects) -> None:
    size = fault.size or DEFAULT_SIZES.get(fault.kind, 1)
    match fault.kind:
        case "stale-sampler":
            effects.nothing_sent = True
        case "partial-sync":
            effects.unsent.append(fault.parameters)
        case "quantised-sampler":
            effects.sampler_bits = size
        case "wrong-temperature":
            effects.temperature_factor *= size
        case "raw-logprobs":
            effects.raw_logprobs = True
        case "shifted-logprobs":
            effects.shifted_logprobs = True
        case "lr-spike":
            effects.lr_factor *= size
        case "lr-ramp":
            effects.lr_factor *= math.exp(min((age + 1) * math.log(size), math.log(MAX_RAMP)))
        case "poisoned-batches":
            effects.inverted_rewards = True
        case "dead-reward":
            effects.dead_reward = True
        case "nan-gradient":
            effects.nan_ranks.append(fault.rank)
        case "hung-actor":
            effects.hung_ranks.append(fault.rank)

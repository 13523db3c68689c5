"""The runs that are compared, and what is expected of each fault. Only the scoring sees the expectations."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from trainer_agent.protocol import Cause
from trainer_agent.rl.config import Config, FaultKind
from trainer_agent.rl.presets import tiny_config

Arm = Literal["unguarded", "practice", "no-remedy", "steadyrun"]
ARMS: tuple[Arm, ...] = get_args(Arm)
KINDS: tuple[FaultKind, ...] = get_args(FaultKind)

RIGHT_CAUSES: dict[FaultKind, Cause] = {
    "stale-sampler": "sampler_stale",
    "partial-sync": "sampler_stale",
    "quantised-sampler": "sampler_numerics",
    "wrong-temperature": "sampler_numerics",
    "raw-logprobs": "sampler_numerics",
    "shifted-logprobs": "logprobs_misaligned",
    "lr-spike": "optimization",
    "lr-ramp": "optimization",
    "poisoned-batches": "reward_source",
    "nan-gradient": "non_finite",
    "dead-reward": "reward_source",
    "hung-actor": "stalled",
}


@dataclass(frozen=True)
class Case:
    kind: FaultKind
    permanent: bool

    @property
    def name(self) -> str:
        return f"{self.kind}, {'permanent' if self.permanent else 'passing'}"

    @property
    def mendable(self) -> bool:
        """Whether a resync, other data, another seed, a lower rate or fresh actors can undo what is broken."""
        if self.permanent:
            return self.kind in ("lr-spike", "lr-ramp")  # A cap on the rate undoes any rise.
        return self.kind != "dead-reward"


@dataclass(frozen=True)
class Setting:
    """What a fault-free run and the faulty runs that are measured against it share."""

    seed: int
    steps: int
    model: Path
    on_ray: bool = False

    @property
    def fault_step(self) -> int:
        """A third of the way in. Five consecutive seeds spread it evenly between two checkpoints."""
        return self.steps // 3 + 1 + 2 * self.seed % 10

    def config(self, case: Case | None, output: Path) -> Config:
        overrides: dict[str, Any] = {
            "steps": self.steps,
            "model.path": str(self.model),
            "evaluation.every": 5,
            # Without these two, wrong sampler logprobs would change nothing in training.
            "rollout.temperature": 0.8,
            "algorithm.correction": "token-truncate",
        }
        if self.on_ray:
            overrides |= {"cluster.ray": "local", "cluster.timeout": 20}
        if case:
            overrides["faults"] = [{"kind": case.kind, "step": self.fault_step, "permanent": case.permanent}]
        return tiny_config(output, self.seed, overrides)

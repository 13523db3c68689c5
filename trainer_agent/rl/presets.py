"""Ready configs for the tiny model, which trains in seconds on one core."""

from pathlib import Path
from typing import Any

from trainer_agent.rl.config import Config
from trainer_agent.rl.config_file import build_config

FAULT_STEP = 55
DEMO_FAULTS: dict[str, dict[str, Any]] = {
    # The routine sync stops taking effect, though it reports success, until the link is rebuilt.
    "stale-sampler": {},
    # A scheduler bug: the rate is wrong from this step on, every time that the run gets there.
    "lr-spike": {"permanent": True, "size": 30},
    "nan-gradient": {},
}


def tiny_config(output: str | Path, seed: int = 0, overrides: dict[str, Any] | None = None) -> Config:
    """`overrides` has dotted keys. Runs that are given the same `model.path` share one warm-up."""
    values = {
        "name": "sums",
        "output": output,
        "steps": 200,
        "seed": seed,
        "export": False,
        "model": {"path": str(Path(output) / "warm-up"), "tiny": True},
        "data": {"max_prompt_tokens": 16},
        "rollout": {"prompts": 32, "group_size": 8, "max_new_tokens": 5},
        "algorithm": {"updates": 4},
        "optimizer": {"lr": 1.5e-4, "max_norm": 10},
        "cluster": {"device": "cpu"},
        "evaluation": {"problems": 1024},
        "guard": {"checkpoint_every": 10, "wait_for_verdict": True},
    }
    return build_config(values, overrides or {})


def demo_config(fault: str | None, seed: int, output: str | Path, model: str | Path | None = None) -> Config:
    """The tiny run with one of `DEMO_FAULTS` at `FAULT_STEP`, or with none. `model` is where the warm-up is kept."""
    overrides: dict[str, Any] = {"name": f"demo-{fault or 'healthy'}"}
    if fault:
        overrides["faults"] = [{"kind": fault, "step": FAULT_STEP, **DEMO_FAULTS[fault]}]
    if model:
        overrides["model.path"] = str(model)
    return tiny_config(output, seed, overrides)

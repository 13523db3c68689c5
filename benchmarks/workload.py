"""The scalars of a healthy run. Only the standard library is used, since every tracker's environment imports this."""

import random
from collections.abc import Iterator, Mapping

type Row = dict[str, float]

# The first sixteen are names that the default rules watch or the dashboard charts.
LEVELS = {
    "grad_norm": 0.2,
    "loss": 0.1,
    "reward": 0.5,
    "reward_std": 0.4,
    "reward_zero_variance": 0.2,
    "entropy": 0.8,
    "learning_rate": 1e-6,
    "response_length": 900.0,
    "truncated_fraction": 0.02,
    "policy/kl": 1e-3,
    "policy/clip_fraction": 0.01,
    "policy/tail_fraction": 1e-4,
    "mismatch/abs_mean": 0.01,
    "mismatch/abs_max": 0.6,
    "mismatch/k3": 5e-4,
    "mismatch/prob_gap": 0.004,
    **{f"grad_norm/by_layer/model.layers.{layer}": 0.05 for layer in range(8)},
    **{f"timing_s/{phase}": 10.0 for phase in ("gen", "reward", "old_log_prob", "ref", "adv", "update_actor", "save")},
    **{f"{name}/{part}": 300.0 for name in ("prompt_length", "global_seqlen") for part in ("min", "mean", "max")},
    **{f"critic/{name}/{part}": 1.0 for name in ("advantages", "returns") for part in ("min", "mean", "max")},
    **{f"perf/{name}": 60.0 for name in ("mfu", "throughput", "allocated_gb", "reserved_gb", "cpu_memory_gb")},
    **{f"val/{name}/accuracy": 0.4 for name in ("aime", "gsm8k")},
}


def rows(steps: int, levels: Mapping[str, float] = LEVELS, seed: int = 0) -> Iterator[Row]:
    """Noise of about 6% in all 64 bits, which is the hardest case for compression."""
    noise = random.Random(seed).random
    for _ in range(steps):
        yield {name: level * (0.85 + 0.15 * (noise() + noise())) for name, level in levels.items()}

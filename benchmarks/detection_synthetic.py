"""The rules on generated runs: how often pure noise stops one, and the engine's speed and state size.

usage: python benchmarks/detection_synthetic.py
"""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from math import exp, sqrt
from random import Random

import msgpack

from monitor.rules import Engine, Sample

RUNS, STEPS, LONG_STEPS = 200, 1000, 100_000


def wandering(rng: Random, sigma: float, memory: float) -> Iterator[float]:
    """Normal noise in which each value keeps `memory` of the last."""
    value = rng.gauss(0, sigma)
    while True:
        yield (value := memory * value + rng.gauss(0, sigma * sqrt(1 - memory**2)))


NOISE: dict[str, tuple[str, Callable[[Random], Iterator[float]]]] = {
    "reward 0.3 ± 0.1": ("reward", lambda rng: (max(0, 0.3 + x) for x in wandering(rng, 0.1, 0))),
    "reward 0 ± 1": ("reward", lambda rng: wandering(rng, 1, 0)),
    "reward of 0 or 1, mean 0.6": ("reward", lambda rng: (float(rng.random() < 0.6) for _ in range(STEPS))),
    "reward 0.5 ± 0.1, correlation 0.8": ("reward", lambda rng: (0.5 + x for x in wandering(rng, 0.1, 0.8))),
    "loss ± 50%, correlation 0.3": ("loss", lambda rng: map(exp, wandering(rng, 0.5, 0.3))),
    "loss ± 5%, correlation 0.9": ("loss", lambda rng: map(exp, wandering(rng, 0.05, 0.9))),
}
# A verl run's usual keys, with a level and the standard deviation of its logarithm.
LEVELS = {
    "actor/grad_norm": (0.3, 0.4),
    "actor/pg_loss": (0.01, 1),
    "actor/pg_clipfrac": (0.003, 0.6),
    "actor/ppo_kl": (0.0005, 1),
    "actor/entropy": (0.5, 0.1),
    "actor/lr": (1e-6, 0),
    "critic/score/mean": (0.5, 0.15),
    "response_length/mean": (500, 0.1),
    "response_length/clip_ratio": (0.02, 0.5),
    "frac_reward_zero_std": (0.2, 0.2),
    "grad_clip_frequency": (0.05, 0.1),
    "training/rollout_probs_diff_mean": (0.003, 0.1),
    "rollout_corr/k3_kl": (0.001, 0.3),
    "rollout_corr/kl": (0.001, 0.3),
    "token_mult_prob_error": (1.01, 0.001),
}


def stops(key: str, values: Iterator[float]) -> bool:
    engine = Engine()
    events = (e for step, value in enumerate(islice(values, STEPS)) for e in engine.feed(Sample(step, {key: [value]})))
    return any(event.incident.severity == "critical" for event in events)


def judge_evaluations(rng: Random, problems: int, accuracy: float) -> set[str]:
    """The severities that 100 evaluations of an unchanging model lead to, while reward rises."""
    engine, found = Engine(), set()
    for step in range(1, STEPS + 1):
        values = {"reward": [0.3 + 0.6 * step / STEPS + rng.gauss(0, 0.002)]}
        if step % (STEPS // 100) == 0:
            values["eval/score"] = [sum(rng.random() < accuracy for _ in range(problems)) / problems]
        found |= {event.incident.severity for event in engine.feed(Sample(step, values))}
    return found


def time_engine(title: str, factor: Callable[[str, int], float]) -> None:
    rng, engine = Random(0), Engine()
    samples = [
        Sample(step, {key: [level * factor(key, step) * exp(rng.gauss(0, s))] for key, (level, s) in LEVELS.items()})
        for step in range(LONG_STEPS)
    ]
    start = time.process_time()
    events = sum(len(engine.feed(sample)) for sample in samples)
    seconds, size = time.process_time() - start, len(msgpack.packb(engine.state_dict()))
    print(f"{title}: {LONG_STEPS:,} steps in {seconds:.1f} s, {events} events, state {size / 1000:.0f} kB")


def main() -> None:
    for title, (key, values) in NOISE.items():
        print(f"{title}: {sum(stops(key, values(Random(seed))) for seed in range(RUNS))}/{RUNS} stopped")
    for problems, accuracy in ((30, 0.1), (30, 0.4), (500, 0.4)):
        runs = [judge_evaluations(Random(seed), problems, accuracy) for seed in range(RUNS)]
        warned, stopped = (sum(severity in run for run in runs) for severity in ("warning", "critical"))
        print(f"evaluation on {problems} problems at {accuracy}: {warned}/{RUNS} warned, {stopped}/{RUNS} stopped")
    broken = {"actor/grad_norm": 100, "actor/entropy": 10, "critic/score/mean": 0.1, "response_length/mean": 4}
    time_engine("healthy", lambda key, step: 1)
    time_engine("broken from step 1,000", lambda key, step: broken.get(key, 1) if step >= 1000 else 1)
    trends = {"actor/grad_norm": 1, "actor/entropy": -1, "critic/score/mean": 0.3, "response_length/mean": 0.7}
    time_engine("drifting", lambda key, step: (1 + step / 2000) ** trends.get(key, 0))


if __name__ == "__main__":
    main()

"""Seeded runs for the rules' tests: each signal is a function of the step, with noise."""

import math
import random

from monitor.rules import Engine, Sample

# Healthy levels, and the standard deviation of the logarithm.
HEALTHY = {
    "grad_norm": (0.2, 0.2),
    "reward": (0.6, 0.08),
    "entropy": (0.5, 0.05),
    "response_length": (400, 0.05),
    "learning_rate": (1e-6, 0),
    "mismatch/abs_mean": (0.01, 0.1),
}
SEEDS = range(8)


def after(step, before, value):
    return lambda now: before if now < step else value


def ramp(first, last, before, value):
    return lambda now: before + (value - before) * min(1, max(0, (now - first) / (last - first)))


def series(steps, seed=0, noise=0.05, **levels):
    """Only the given signals. A double underscore in a name stands for a slash."""
    return _samples(steps, seed, {name: (level, noise) for name, level in _named(levels).items()})


def rl_run(steps, seed=0, **levels):
    """A healthy RL run, but for the given signals."""
    changed = {name: (level, HEALTHY.get(name, (0, 0))[1]) for name, level in _named(levels).items()}
    return _samples(steps, seed, HEALTHY | changed)


def _named(levels):
    return {name.replace("__", "/"): level for name, level in levels.items()}


def _samples(steps, seed, signals):
    rng = random.Random(seed)
    samples = []
    for step in range(1, steps + 1):
        values = {}
        for name, (level, noise) in signals.items():
            value = level(step) if callable(level) else level
            origin = 1 if name == "token_mult_prob_error" else 0
            values[name] = [origin + (value - origin) * math.exp(rng.gauss(0, noise))]
        samples.append(Sample(step, values))
    return samples


def events_of(samples, engine=None):
    engine = engine or Engine()
    return [event for sample in samples for event in engine.feed(sample)]


def first(events, severity):
    return next((event.incident for event in events if event.incident.severity == severity), None)


def kinds(events):
    return [(event.kind, event.incident.severity) for event in events if event.kind != "updated"]

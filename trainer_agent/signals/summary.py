"""Turns the tallies of all ranks into the series of one step."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from trainer_agent.protocol import MISMATCH_BY_POSITION, MISMATCH_BY_PROBABILITY, WORST_SEQUENCES, Signal
from trainer_agent.signals.observations import WORST_COUNT, Observations, Tally


class Ranges:
    """A family of series that split the tokens at some edges."""

    def __init__(self, family: str, edges: Sequence[float], top: str) -> None:
        # For each edge, the names of the count and the summed gap of the tokens above it.
        self.sums = {edge: (f"{family}{edge}/count", f"{family}{edge}/gap") for edge in edges}
        self._series = [f"{family}{low}-{high}" for low, high in pairwise([0, *edges, top])]

    def mean_gaps(self, sums: dict[str, float]) -> dict[str, float]:
        values = {}
        count, gap = sums["finite"], sums["gap"]
        above = [(sums[count_name], sums[gap_name]) for count_name, gap_name in self.sums.values()]
        for series, (count_above, gap_above) in zip(self._series, [*above, (0, 0)], strict=True):
            if count > count_above:
                values[series] = max(gap - gap_above, 0.0) / (count - count_above)
            count, gap = count_above, gap_above
        return values


# By tokens into the response, and by the sampler's probability of the token.
BY_POSITION = Ranges(MISMATCH_BY_POSITION, (16, 128, 1024, 8192), "inf")
BY_PROBABILITY = Ranges(MISMATCH_BY_PROBABILITY, (0.01, 0.1, 0.5), "1")


@dataclass
class Summary:
    values: dict[str, list[float]] = field(default_factory=dict)
    histograms: dict[str, list[int]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)


def summarise(parts: Sequence[Observations]) -> Summary:
    """Merge the drains of every rank or worker. Drains of one probe must come in the order they were made."""
    tallies = _merge(parts)
    summary = Summary()
    for update in tallies.pop("updates").items if "updates" in tallies else ():
        for name, value in update.items():
            summary.values.setdefault(str(name), []).append(value)

    values: dict[str, float] = {}
    for kind, tally in tallies.items():
        if tally.size:
            values |= _FORMULAS[kind](tally)
            summary.histograms |= {str(name): list(counts) for name, counts in tally.histograms.items()}
    # Updates pass over the rollout's tokens again, so they are counted only when no rollout was seen.
    if counted := tallies.get("lengths") or tallies.get("policy"):
        values[Signal.TOKENS] = counted.size
    summary.values |= {str(name): [float(value)] for name, value in values.items()}

    if "mismatch" in tallies and (worst := tallies["mismatch"].items):
        summary.details[WORST_SEQUENCES] = sorted(worst, key=lambda item: -item["gap"])[:WORST_COUNT]
    return summary


def _merge(parts: Sequence[Observations]) -> dict[str, Tally]:
    """Add up the shards of each kind, taking each shard from the one replica that saw most of it."""
    if len(parts) == 1:
        return dict(parts[0].tallies())
    shards: dict[tuple[str, Hashable], dict[Hashable, Tally]] = defaultdict(lambda: defaultdict(Tally))
    for part in sorted(parts, key=lambda part: (part.data_rank or 0, part.rank)):
        for kind, tally in part.tallies().items():
            if kind == "updates":
                shard, replica = None, part.source
            elif part.data_rank is None:
                shard, replica = part.source, part.source
            else:
                shard, replica = part.data_rank, part.rank
            shards[kind, shard][replica].add(tally)
    merged: dict[str, Tally] = defaultdict(Tally)
    for (kind, _), replicas in shards.items():
        merged[kind].add(max(replicas.values(), key=lambda tally: tally.size))
    return merged


def _policy(tally: Tally) -> dict[str, float]:
    sums, count = tally.sums, tally.size
    ess = sums["ratio"] ** 2 / (count * sums["ratio_squared"]) if sums["ratio_squared"] else 0.0
    values: dict[str, float] = {
        Signal.POLICY_KL: 0.0 - sums["log_ratio"] / count,
        Signal.POLICY_KL_K3: sums["k3"] / count,
        Signal.POLICY_ESS: min(ess, 1.0),
        Signal.POLICY_LOG_RATIO_MIN: -tally.maxima["negated"],
        Signal.POLICY_LOG_RATIO_MAX: tally.maxima["log_ratio"],
        Signal.POLICY_TAIL_FRACTION: sums["tail"] / count,
    }
    if bounded := sums["bounded"]:
        values[Signal.POLICY_CLIP_LOW] = sums["clip_low"] / bounded
        values[Signal.POLICY_CLIP_HIGH] = sums["clip_high"] / bounded
        values[Signal.POLICY_CLIP_FRACTION] = (sums["clip_low"] + sums["clip_high"]) / bounded
    for bound in (Signal.POLICY_BOUND_LOW, Signal.POLICY_BOUND_HIGH):
        if bound in tally.maxima:
            values[bound] = tally.maxima[bound]
    return values


def _mismatch(tally: Tally) -> dict[str, float]:
    sums, count = tally.sums, tally.sums["finite"]
    values: dict[str, float] = {Signal.MISMATCH_NON_FINITE: (tally.size - count) / tally.size}
    if not count:
        return values
    mean = defaultdict(float, {name: total / count for name, total in sums.items()})
    values |= {
        Signal.MULT_PROB_ERROR: 1 + mean["excess_error"],
        Signal.MISMATCH_K1: 0.0 - mean["log_ratio"],
        Signal.MISMATCH_K1_REVERSE: mean["log_ratio"] + mean["log_ratio_by_rise"],
        Signal.MISMATCH_K3: mean["k3"],
        Signal.MISMATCH_K3_REVERSE: mean["k3_reverse"],
        Signal.MISMATCH_JS: (mean["twice_js"] + mean["past_cap"]) / 2,
        Signal.MISMATCH_ABS_MEAN: mean["gap"],
        Signal.MISMATCH_ABS_MAX: tally.maxima["gap"],
        Signal.MISMATCH_RATIO_MEAN: 1 + mean["excess_ratio"],
        Signal.MISMATCH_PROB_GAP: mean["prob_gap"],
        Signal.MISMATCH_PROB_GAP_MAX: tally.maxima["prob_gap"],
        Signal.MISMATCH_TAIL_FRACTION: mean["tail"],
        Signal.MISMATCH_PLACEHOLDERS: mean["placeholder"],
    }
    if sums["pairs"]:
        values[Signal.MISMATCH_SHIFTED] = min(sums["gap_ahead"], sums["gap_behind"]) / sums["pairs"]

    # The trainer's probability is the sampler's plus a difference, so rounding in the large terms cancels.
    variance = mean["prob_squared"] - mean["prob"] ** 2
    cross = mean["prob_by_difference"] - mean["prob"] * mean["difference"]
    trainer_variance = variance + 2 * cross + mean["difference_squared"] - mean["difference"] ** 2
    if min(variance, trainer_variance) > 1e-6 * (mean["prob_squared"] + mean["difference_squared"]):
        correlation = (variance + cross) / math.sqrt(variance * trainer_variance)
        values[Signal.MISMATCH_PROB_CORRELATION] = max(-1.0, min(correlation, 1.0))

    return values | BY_POSITION.mean_gaps(sums) | BY_PROBABILITY.mean_gaps(sums)


def _rewards(tally: Tally) -> dict[str, float]:
    rewards: list[float] = []
    groups: dict[Hashable, list[float]] = defaultdict(list)
    placed = 0
    for batch, grouping in tally.items:
        rewards += batch
        if isinstance(grouping, int):
            for index, reward in enumerate(batch, placed):
                groups[grouping, index // grouping].append(reward)
            placed += len(batch)
        elif grouping is not None:
            for group, reward in zip(grouping, batch, strict=True):
                groups[group].append(reward)
    mean = sum(rewards) / len(rewards)
    variance = sum((reward - mean) * (reward - mean) for reward in rewards) / len(rewards)
    values: dict[str, float] = {Signal.REWARD: mean, Signal.REWARD_STD: math.sqrt(variance)}
    if flat := [all(reward == group[0] for reward in group) for group in groups.values() if len(group) > 1]:
        values[Signal.ZERO_VARIANCE_GROUPS] = sum(flat) / len(flat)
    return values


_FORMULAS: dict[str, Callable[[Tally], dict[str, float]]] = {
    "policy": _policy,
    "mismatch": _mismatch,
    "rewards": _rewards,
    "lengths": lambda tally: {Signal.RESPONSE_LENGTH: tally.size / tally.sums["sequences"]},
    "truncated": lambda tally: {Signal.TRUNCATED: tally.sums["truncated"] / tally.size},
    "version": lambda tally: {Signal.SAMPLER_VERSION: min(tally.items)},
}

"""The policy ratio: current weights against those that the rollout was scored with."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from trainer_agent.protocol import Histogram, Signal
from trainer_agent.signals import masks, tokens
from trainer_agent.signals.arrays import Array, TorchOps, ops_for
from trainer_agent.signals.observations import Tally, combined, histogram_of
from trainer_agent.signals.tokens import MAX_EXPONENT, Statistics

ALGORITHMS = ("grpo", "ppo", "dapo", "gspo", "cispo")

type Bounds = tuple[float | None, float | None]


def observe(
    logprobs: Any, old_logprobs: Any, mask: Any, advantages: Any, clip: Sequence[float | None] | None, algorithm: str
) -> Callable[[], Tally]:
    algorithm = str(algorithm).lower()
    if algorithm not in ALGORITHMS:
        raise ValueError(f"algorithm must be one of {', '.join(ALGORITHMS)}, not {algorithm!r}")
    if logprobs is None or old_logprobs is None:
        raise ValueError("observe_update needs both logprobs and old_logprobs")
    bounds = _bounds(clip)
    current, old, mask = tokens.matrices(logprobs=logprobs, old_logprobs=old_logprobs, mask=mask)
    advantages = _advantages(advantages, current)
    if not current.numel():
        return Tally
    # CISPO clips the weight of a token whichever way its advantage points.
    signs = None if algorithm == "cispo" else advantages
    ops, by_sequence = ops_for(current), algorithm == "gspo"
    with ops.quiet():
        parts = [_measure(ops, bounds, by_sequence, *chunk) for chunk in tokens.chunks(ops, current, old, mask, signs)]
    return lambda: combined([_tally(statistics, bounds) for statistics in parts])


def _tally(statistics: Statistics, bounds: Bounds) -> Tally:
    rows = statistics.rows()
    if not (size := int(sum(rows["tokens"]))):
        return Tally()
    tally = statistics.tally(size, Histogram.POLICY_TOKEN)
    tally.sums["log_ratio"] = sum(rows["log_ratio"])
    tally.maxima = {"log_ratio": tally.sums.pop("max"), "negated": tally.sums.pop("negated_min")}
    for name, bound in zip((Signal.POLICY_BOUND_LOW, Signal.POLICY_BOUND_HIGH), bounds, strict=True):
        if bound is not None:
            tally.maxima[name] = bound
            tally.sums["bounded"] = size
    tally.histograms[Histogram.POLICY_SEQUENCE] = histogram_of(
        total / length for total, length in zip(rows["log_ratio"], rows["tokens"], strict=True) if length
    )
    return tally


def _bounds(clip: Sequence[float | None] | None) -> Bounds:
    if clip is None:
        return None, None
    try:
        low, high = [None if bound is None else float(bound) for bound in clip]
    except (TypeError, ValueError):
        low = high = math.nan
    if not ((low is None or low <= 1) and (high is None or high >= 1)):
        raise ValueError(f"clip must be the ratio's (low, high) bounds around 1, such as (0.8, 1.28), not {clip!r}")
    # No ratio reaches these, which is how CISPO recipes switch a bound off.
    return None if low is None or low <= 0 else low, None if high == math.inf else high


def _advantages(advantages: Any, like: Tensor) -> Tensor | None:
    if advantages is None:
        return None
    values = tokens.local(advantages, "advantages")
    if not (values.is_cpu and like.is_cpu):
        values = values.to(like.device, non_blocking=True)
    sequences, length = like.shape
    if values.shape in (like.shape, (sequences, 1)):
        return values
    if values.shape == (sequences,):
        return values[:, None]
    if sequences == 1 and values.shape == (length,):
        return values[None]
    raise ValueError(
        f"advantages must be [{sequences}] or [{sequences}, {length}] to match logprobs, not {list(values.shape)}"
    )


def _measure(
    ops: TorchOps,
    bounds: Bounds,
    by_sequence: bool,
    current: Array,
    old: Array,
    mask: Array | None,
    signs: Array | None,
) -> Statistics:
    """A non-finite token inside the mask spreads into the sums, as it does into the loss."""
    lib, count, dot = ops.lib, ops.count, ops.dot
    columns, counted = masks.counted(ops, None if mask is None else ops.cast(mask, bool), current)
    log_ratio = counted.zeroed(tokens.difference(ops, current[:, columns], old[:, columns]))
    rows = {"tokens": counted.lengths(), "log_ratio": log_ratio.sum(1)}
    size = abs(log_ratio)
    sums = {
        "max": ops.largest(counted.sunk(log_ratio)),
        "negated_min": ops.largest(counted.sunk(-log_ratio)),
        "tail": count(size > tokens.TAIL),
    }

    capped = bounded = log_ratio
    if not (ops.within(sums["max"], MAX_EXPONENT) and ops.within(sums["negated_min"], MAX_EXPONENT)):
        capped, bounded = log_ratio.clip(None, MAX_EXPONENT), log_ratio.clip(-MAX_EXPONENT, MAX_EXPONENT)
    (sums["k3"],) = tokens.k3_sums(ops, size, lib.expm1(capped) - capped)
    ratio = counted.zeroed(lib.exp(bounded))
    sums["ratio"] = ops.total(ratio)
    sums["ratio_squared"] = dot(ratio, ratio)

    if signs is not None and signs.shape[1] > 1:
        signs = signs[:, columns]
    judged = (rows["log_ratio"] / rows["tokens"])[:, None] if by_sequence else log_ratio
    for name, bound, beyond in (("clip_low", bounds[0], operator.lt), ("clip_high", bounds[1], operator.gt)):
        if bound is not None:
            clipped = beyond(judged, math.log(bound))
            sums[name] = count(counted.among(clipped if signs is None else clipped & beyond(signs, 0)))
    return Statistics(ops, sums, rows, ops.histogram(log_ratio))

"""The mismatch: the trainer's logprobs against the sampler's, on the same weights."""

import math
from collections.abc import Callable

from torch import Tensor

from trainer_agent.protocol import Histogram
from trainer_agent.signals import masks, tokens, worst
from trainer_agent.signals.arrays import Array, TorchOps, ops_for
from trainer_agent.signals.observations import Tally, combined, histogram_of
from trainer_agent.signals.summary import BY_POSITION, BY_PROBABILITY
from trainer_agent.signals.tokens import MAX_EXPONENT, Download, Statistics

# A sampler logprob of exactly 0 is a placeholder when the trainer's is further off than this.
PLACEHOLDER_GAP = 0.1


def observe(
    sampler: Tensor, old: Tensor, mask: Tensor | None, token_ids: Tensor | None
) -> tuple[Callable[[], Tally], Callable[[], list[float]]]:
    """Readers of the mismatch and, since the same pass counts them, of the sequences' lengths."""
    ops = ops_for(old)
    with ops.quiet():
        parts = [_measure(ops, *chunk) for chunk in tokens.chunks(ops, sampler, old, mask, token_ids)]

    def read() -> Tally:
        tally = combined([_tally(statistics) for statistics, _ in parts])
        tally.items = worst.read([windows for _, windows in parts])
        return tally

    return read, lambda: [length for statistics, _ in parts for length in statistics.rows()["tokens"]]


def _tally(statistics: Statistics) -> Tally:
    rows = statistics.rows()
    tally = statistics.tally(int(sum(rows["tokens"])), Histogram.MISMATCH_TOKEN)
    tally.sums.update(finite=sum(rows["finite"]), log_ratio=sum(rows["log_ratio"]))
    tally.maxima = {"gap": tally.sums.pop("max_gap"), "prob_gap": tally.sums.pop("max_prob_gap")}
    tally.histograms[Histogram.MISMATCH_SEQUENCE] = histogram_of(
        total / finite if finite == length else math.nan
        for total, finite, length in zip(rows["log_ratio"], rows["finite"], rows["tokens"], strict=True)
        if length
    )
    return tally


def _measure(
    ops: TorchOps, sampler: Array, old: Array, mask: Array | None, ids: Array | None
) -> tuple[Statistics, Download]:
    """Non-finite tokens are counted and binned, and stay out of everything else."""
    lib, total, count, dot = ops.lib, ops.total, ops.count, ops.dot
    inside = None if mask is None else ops.cast(mask, bool)
    columns, counted = masks.counted(ops, inside, old)
    shown = [sampler, old, inside, ids]
    sampler, old = sampler[:, columns], old[:, columns]
    log_ratio = counted.zeroed(tokens.difference(ops, old, sampler))
    sampler, old = ops.floats(sampler), ops.floats(old)
    histogram, gap = ops.histogram(log_ratio), abs(log_ratio)
    finite_lengths = lengths = counted.lengths()
    max_gap = ops.largest(gap)
    if not ops.within(max_gap, math.inf):
        counted = counted.narrowed(gap < math.inf)
        log_ratio, gap = counted.zeroed(log_ratio), counted.zeroed(gap)
        finite_lengths, max_gap = counted.lengths(), ops.largest(gap)
    rows = {"tokens": lengths, "finite": finite_lengths, "log_ratio": log_ratio.sum(1)}
    sums = {
        "gap": total(gap),
        "max_gap": max_gap,
        "tail": count(gap > tokens.TAIL),
        "placeholder": count((sampler == 0) & (gap > PLACEHOLDER_GAP)),
    }

    up, down, base = log_ratio, -log_ratio, sampler
    if not ops.within(max_gap, MAX_EXPONENT):
        up, down = up.clip(None, MAX_EXPONENT), down.clip(None, MAX_EXPONENT)
        sums["past_cap"] = -total(up + down)
        # Raised as far as `up` was capped, so that the difference of the probabilities below stays right.
        base = lib.maximum(sampler, old - MAX_EXPONENT)

    # rise = e^d - 1 and fall = e^-d - 1 give every divergence without cancelling against 1.
    rise, fall = lib.expm1(up), lib.expm1(down)
    sums["excess_ratio"] = total(rise)
    sums["excess_error"] = total(lib.maximum(rise, fall))
    sums["log_ratio_by_rise"] = dot(log_ratio, rise)
    sums["k3"], sums["k3_reverse"] = tokens.k3_sums(ops, gap, rise - up, fall - down)
    # The Jensen-Shannon term reduces to log cosh(d / 2), which goes on in a straight line past the cap.
    sums["twice_js"] = total(lib.log1p(rise * fall * -0.25))
    del up, down, fall  # The next arrays take their place in the cache.

    prob = counted.zeroed(lib.exp(base))
    change = rise * prob
    prob_gap = abs(change)
    # The variance is a difference of these two, so they get the slower, pairwise sum.
    sums["prob"], sums["prob_squared"] = prob.sum(), (prob * prob).sum()
    sums["prob_by_difference"] = dot(prob, change)
    sums["difference"] = total(change)
    sums["difference_squared"] = dot(change, change)
    sums["prob_gap"] = total(prob_gap)
    sums["max_prob_gap"] = ops.largest(prob_gap)
    del rise, change, prob_gap

    pairs = counted.neighbours()
    sums["pairs"] = pairs.count()
    sums["gap_ahead"] = total(abs(pairs.zeroed(old[:, 1:] - sampler[:, :-1])))
    sums["gap_behind"] = total(abs(pairs.zeroed(old[:, :-1] - sampler[:, 1:])))

    for edge, (count_name, gap_name) in BY_PROBABILITY.sums.items():
        sums[count_name], sums[gap_name] = ops.count_and_sum(prob >= edge, gap)
    for edge, (count_name, gap_name) in BY_POSITION.sums.items():
        if edge < gap.shape[1]:
            sums[count_name], sums[gap_name] = counted.after(int(edge), gap)
    return Statistics(ops, sums, rows, histogram), worst.cut(ops, gap, columns.start, shown)

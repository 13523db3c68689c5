"""Fewer points for a chart, with no spike and no stretch of non-finite values lost."""

import numpy as np

from monitor.store.codec import Floats, Ints, pack_counts

COUNT_PARTS = 8


def thin(steps: Ints, values: Floats, points: int) -> tuple[Ints, Floats]:
    """At most `points` of the given points: both ends, and each equal part's lowest, highest and first non-finite."""
    if len(values) <= points:
        return steps, values
    finite = np.isfinite(values)
    picks = 2 if finite.all() else 3
    ends = [0, len(values) - 1] if points >= picks + 2 else []
    width = -(-len(values) // max(1, (points - len(ends)) // picks))
    starts = np.arange(0, len(values), width)
    # The last part is filled up with its last value, which a tie then never picks.
    highs = lows = parts = np.concatenate([values, values[-1:].repeat(-len(values) % width)]).reshape(-1, width)
    chosen = []
    if picks == 3:
        broken = ~np.isfinite(parts)
        highs, lows = np.where(broken, -np.inf, parts), np.where(broken, np.inf, parts)
        chosen.append((starts + broken.argmax(axis=1))[broken.any(axis=1)])
    chosen += [starts + highs.argmax(axis=1), starts + lows.argmin(axis=1), np.array(ends, np.int64)]
    kept = np.zeros(len(values), bool)
    kept[np.concatenate(chosen)[:points]] = True
    places = kept.nonzero()
    return steps[places], values[places]


def summarise_counts(steps: Ints, counts: Ints) -> bytes:
    """A histogram's sums over a few equal parts, each under its last step. Empty for few or unordered steps."""
    if len(steps) < COUNT_PARTS**2 or (steps[1:] <= steps[:-1]).any():
        return b""
    edges = np.arange(COUNT_PARTS + 1) * len(steps) // COUNT_PARTS
    return pack_counts(steps[edges[1:] - 1], np.add.reduceat(counts, edges[:-1]))

"""The few statistics that the rules rest on. Lists are short, so plain Python is quicker than numpy."""

from collections.abc import Sequence
from itertools import accumulate, combinations
from math import dist, sqrt
from operator import sub

# Two independent normal draws differ by 2 / sqrt(pi) standard deviations on average.
_SIGMA_PER_DIFFERENCE = 0.886
# The median size of a second difference of normal draws: 0.6745 * sqrt(6) standard deviations.
_MEDIAN_BEND = 1.652
# A change point is plausible while its fit is within this many noise variances of the best one.
_PLAUSIBLE = 3.0


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def median(values: Sequence[float]) -> float:
    ordered, size = sorted(values), len(values)
    return (ordered[size // 2] + ordered[(size - 1) // 2]) / 2


def noise(values: Sequence[float]) -> float:
    """The standard deviation, from successive differences, which a trend or a level shift barely inflates."""
    if len(values) < 2:
        return 0.0
    return _SIGMA_PER_DIFFERENCE * sum(map(abs, map(sub, values[1:], values))) / (len(values) - 1)


def rms_noise(values: Sequence[float]) -> float:
    """Like `noise`, but right for values that are mostly alike and now and then far off, as rewards of 0 or 1 are."""
    return dist(values[1:], values[:-1]) / sqrt(2 * max(len(values) - 1, 1))


def wander(values: Sequence[float], block: int) -> float:
    """The standard deviation that independent values would need for their means of `block` to vary as these do.

    It exceeds `noise` where neighbours resemble each other, as when data comes in order or one rollout is logged for
    several updates. Second differences keep a steady trend out of it.
    """
    means = [mean(values[end - block : end]) for end in range(len(values), block - 1, -block)]
    if len(means) < 5:
        return 0.0
    slopes = list(map(sub, means[1:], means))
    # Their median, since one past dip or the bend of a learning curve says nothing about the noise.
    bend = median(list(map(abs, map(sub, slopes[1:], slopes))))
    # From so few blocks the estimate is rough, so take the low end of its range.
    return bend / _MEDIAN_BEND * sqrt(block) / (1 + 2 / sqrt(len(means)))


def z_score(difference: float, sigma: float, count: float, other_count: float) -> float:
    """The difference of two means in standard errors."""
    return difference / (sigma * sqrt(1 / count + 1 / other_count) + 1e-12)


def trend(values: Sequence[float]) -> float:
    """Kendall's tau against time: 1 when always rising, about 0 without a trend."""
    signs = [(later > earlier) - (later < earlier) for earlier, later in combinations(values, 2)]
    return mean(signs) if signs else 0.0


def trend_z(values: Sequence[float]) -> float:
    """The trend in standard errors."""
    size = len(values)
    return trend(values) * sqrt(9 * size * (size - 1) / (4 * size + 10))


def lowest_window(values: Sequence[float], width: int) -> int:
    """Where the `width` consecutive values with the lowest mean start."""
    sums = [0.0, *accumulate(values)]
    totals = list(map(sub, sums[width:], sums))
    return totals.index(min(totals)) if totals else 0


def last_crossing(values: Sequence[float], level: float) -> int:
    """The index from which the values lie above `level` on balance: where their cumulative excess is least."""
    sums = [0.0, *accumulate(value - level for value in values)]
    return sums.index(min(sums))


def change_point(values: Sequence[float], sigma: float) -> int:
    """The first index, from 1, at which a flat series may have begun to rise.

    A step and a ramp are fitted at every index by least squares. A late answer would restore a damaged checkpoint and
    an early one only costs a few steps, so the earliest plausible fit wins.
    """
    size, centre = len(values), mean(values)
    explained = [0.0] * size
    step_sum = ramp_sum = 0.0
    for count in range(1, size):
        step_sum += values[size - count] - centre
        ramp_sum += step_sum
        step_spread = count * (size - count) / size
        ramp_spread = count * (count + 1) * (2 * count + 1) / 6 - (count * (count + 1) / 2) ** 2 / size
        explained[size - count] = max(max(step_sum, 0) ** 2 / step_spread, max(ramp_sum, 0) ** 2 / ramp_spread)
    enough = max(explained) - _PLAUSIBLE * sigma * sigma
    index = next(index for index in range(1, size) if explained[index] >= enough)

    # A short ramp up to a plateau fits as a step halfway up: walk back down it.
    while index > 1 and values[index - 1] > median(values[: index - 1]) + 1.5 * sigma:
        index -= 1
    return index

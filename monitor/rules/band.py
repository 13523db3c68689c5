"""The band of a series' own ordinary values, for charts."""

from collections import deque
from collections.abc import Sequence
from math import isfinite

from monitor.rules.gauges import GAUGES, Gauge
from monitor.rules.history import KEEP
from monitor.rules.keys import signal_for
from monitor.rules.stats import median, noise
from monitor.rules.track import SETTLE_ROWS

_SIGMAS = 3
_LEAST = 8


def baseline_band(
    key: str, steps: Sequence[int], values: Sequence[float]
) -> tuple[list[float | None], list[float | None]]:
    """For each point, the low and high edge of what the points before it make ordinary; None until there are enough.

    The band is a guide to the eye, not the rules' limits. Like their baselines, it shuts out passing outliers.
    """
    signal = signal_for(key)
    logarithmic = any(signal in gauge.sources and gauge.floor is not None for gauge in GAUGES)
    gauge = Gauge(key, key, floor=0 if logarithmic and all(not value < 0 for value in values) else None)
    ordinary: deque[float] = deque(maxlen=KEEP)
    outliers: list[float] = []
    lows: list[float | None] = []
    highs: list[float | None] = []
    for _, value in zip(steps, values, strict=True):
        armed = len(ordinary) >= _LEAST
        centre, reach = (median(ordinary), _SIGMAS * noise(list(ordinary))) if armed else (0.0, 0.0)
        lows.append(gauge.unread(centre - reach) if armed else None)
        highs.append(gauge.unread(centre + reach) if armed else None)
        if not isfinite(value) or (reading := gauge.read(value)) is None:
            continue
        outliers.append(reading)
        if not armed or abs(reading - centre) <= 2 * reach:
            ordinary.append(reading)
            outliers.clear()
        elif len(outliers) >= SETTLE_ROWS:
            ordinary.extend(outliers)
            outliers.clear()
    return lows, highs

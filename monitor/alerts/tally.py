"""A run's signals, summed up as they arrive, so that a scrape reads one small value per run.

The tally is stored with the run, and so is the same from every collector and after a restart. It holds:

- `last`: each signal's latest value in attempt number `attempt`;
- `slots`: `[end time, attempt, {signal: [lowest, highest]}]` for the last few stretches of time;
- `non_finite`: how many values were NaN or infinite;
- `counts`: for each histogram, how many values fell in each bucket; `grad_norm_sum` adds up the finite norms.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from monitor.ingest.recent import main_signals
from monitor.store.rows import Piece
from trainer_agent.protocol import HISTOGRAM_EDGES, HISTOGRAM_SIZE, Histogram, Signal

# A value counts as recent for at least the window, and at most one slot longer.
WINDOW_SECONDS = 120
SLOT_SECONDS = 30
MAX_SLOTS = 8

GRAD_NORM_BOUNDS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 1000.0, 10000.0)
# Each is an edge of the agent's own bins, so the counts are exact. They span GSPO's clip band, PPO's and the tails.
_MAGNITUDES = (2**-12, 2**-9, 2**-6, 2**-4, 2**-2, 1.0, 4.0)
LOG_RATIO_BOUNDS = (*(-bound for bound in reversed(_MAGNITUDES)), *_MAGNITUDES)
_BINS = list(pairwise([0, *(HISTOGRAM_EDGES.index(bound) + 1 for bound in LOG_RATIO_BOUNDS), HISTOGRAM_SIZE]))
_HISTOGRAMS = [each.value for each in Histogram]
# Stands for NaN, which compares false with everything and so would pass every alert's threshold unseen.
_BOTH_WAYS = (-math.inf, math.inf)

type Extremes = dict[str, Sequence[float]]


def tally(before: dict[str, Any], rows: Sequence[Piece], attempt: int, now: float) -> dict[str, Any]:
    """The tally after `rows`, which arrived at `now` for attempt number `attempt`."""
    last = dict(before["last"]) if before.get("attempt") == attempt else {}
    counts, non_finite = dict(before.get("counts", {})), before.get("non_finite", 0)
    grad_norm_sum = before.get("grad_norm_sum", 0.0)
    extremes: Extremes = {}
    for signal, name in main_signals(tuple(set().union(*(row.values for row in rows)))).items():
        values = [value for row in rows for value in row.values.get(name, ())]
        if not values:
            continue
        finite = list(filter(math.isfinite, values))
        last[signal] = values[-1]
        non_finite += len(values) - len(finite)
        broken = len(finite) < len(values) and any(map(math.isnan, values))
        extremes[signal] = _BOTH_WAYS if broken else (min(values), max(values))
        if signal == Signal.GRAD_NORM:
            norms = [0] * len(GRAD_NORM_BOUNDS) + [len(values) - len(finite)]
            for value in finite:
                norms[bisect_left(GRAD_NORM_BOUNDS, value)] += 1
            counts[signal] = _added(counts.get(signal), norms)
            grad_norm_sum += sum(finite)
    for name in _HISTOGRAMS:
        if found := [row.histograms[name] for row in rows if name in row.histograms]:
            bins = found[0] if len(found) == 1 else list(map(sum, zip(*found, strict=True)))
            counts[name] = _added(counts.get(name), [sum(bins[start:end]) for start, end in _BINS])
    end = (now // SLOT_SECONDS + 1) * SLOT_SECONDS
    slots = _recent_slots(before, now)
    if slots and slots[-1][:2] == [end, attempt]:
        extremes = _widened(slots.pop()[2], extremes)
    return {
        "attempt": attempt,
        "last": last,
        "slots": [*slots, [end, attempt, extremes]][-MAX_SLOTS:],
        "non_finite": non_finite,
        "counts": counts,
        "grad_norm_sum": grad_norm_sum,
    }


def recent_extremes(stored: dict[str, Any], now: float) -> dict[int, Extremes]:
    """By attempt, so that an alert on a spike can be told from one on the steps after its rollback."""
    found: dict[int, Extremes] = {}
    for _, attempt, extremes in _recent_slots(stored, now):
        found[attempt] = _widened(found.get(attempt, {}), extremes)
    if stored:
        # Steps may take longer than the window; the latest value then stands.
        latest: Extremes = {name: _BOTH_WAYS if math.isnan(x) else (x, x) for name, x in stored["last"].items()}
        found[stored["attempt"]] = _widened(found.get(stored["attempt"], {}), latest)
    return found


def _recent_slots(stored: dict[str, Any], now: float) -> list[Any]:
    return [slot for slot in stored.get("slots", ()) if slot[0] > now - WINDOW_SECONDS]


def _widened(first: Extremes, second: Extremes) -> Extremes:
    both = {
        name: (min(low, first[name][0]), max(high, first[name][1]))
        for name, (low, high) in second.items()
        if name in first
    }
    return first | second | both


def _added(totals: list[float] | None, counts: list[int]) -> list[float]:
    # Floats, as in Prometheus itself: they cannot overflow the stored format.
    return [total + count for total, count in zip(totals or [0.0] * len(counts), counts, strict=True)]

"""What a probe has seen, as sums and counts that merge exactly."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer_agent.protocol import HISTOGRAM_EDGES, HISTOGRAM_SIZE, Signal

WORST_COUNT = 3
ZERO_BIN = len(HISTOGRAM_EDGES) // 2
_MAGNITUDES = HISTOGRAM_EDGES[ZERO_BIN:]


def histogram_bin(value: float) -> int:
    if math.isnan(value):
        return HISTOGRAM_SIZE - 1
    distance = bisect_right(_MAGNITUDES, abs(value))
    return ZERO_BIN + distance if value > 0 else ZERO_BIN - distance


def histogram_of(values: Iterable[float]) -> list[int]:
    counts = [0] * HISTOGRAM_SIZE
    for value in values:
        counts[histogram_bin(value)] += 1
    return counts


@dataclass
class Tally:
    """One kind of observation, such as the mismatch, over `size` tokens or sequences."""

    size: int = 0
    sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    maxima: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, list[int]] = field(default_factory=dict)
    # What no sum can stand for: rewards with their groups, the worst sequences.
    items: list[Any] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        self.size += other.size
        for name, value in other.sums.items():
            self.sums[name] += value
        for name, value in other.maxima.items():
            if math.isnan(value) or value > self.maxima.setdefault(name, value):
                self.maxima[name] = value
        for name, counts in other.histograms.items():
            held = self.histograms.get(name)
            self.histograms[name] = [a + b for a, b in zip(held, counts, strict=True)] if held else list(counts)
        self.items += other.items


def combined(tallies: Sequence[Tally]) -> Tally:
    """Their sum. A single one is not copied, so leave the result as it is."""
    if len(tallies) == 1:
        return tallies[0]
    total = Tally()
    for tally in tallies:
        total.add(tally)
    return total


def update_tally(values: dict[str, float]) -> Tally:
    return Tally(size=1, items=[values])


def gradient_values(norm: float, max_norm: float | None, skipped: bool) -> dict[str, float]:
    """The series of one update that was clipped by norm, or not at all."""
    finite = math.isfinite(norm)
    return {
        Signal.GRAD_NORM: norm,
        Signal.GRAD_NORM_POST_CLIP: min(norm, max_norm) if finite and max_norm else norm,
        Signal.GRAD_CLIPPED: float(max_norm is not None and (not finite or norm > max_norm)),
        Signal.UPDATE_SKIPPED: float(skipped),
    }


class Observations:
    """One drain of one probe. Numbers may still be on their way from the device; reading or pickling waits for them."""

    def __init__(
        self, source: Hashable, rank: int, data_rank: int | None, pending: list[tuple[str, Callable[[], Tally]]]
    ) -> None:
        self.source = source
        self.rank = rank
        # Sources that share a rank in the data-parallel group saw the same tokens. None: nobody else saw these.
        self.data_rank = data_rank
        self._tallies: dict[str, Tally] = {}
        self._pending = pending

    def tallies(self) -> dict[str, Tally]:
        pending, self._pending = self._pending, []
        found: dict[str, list[Tally]] = {}
        for kind, read in pending:
            found.setdefault(kind, []).append(read())
        for kind, tallies in found.items():
            self._tallies[kind] = combined(tallies)
        return self._tallies

    def __bool__(self) -> bool:
        return bool(self._pending or self._tallies)

    def __getstate__(self) -> dict[str, Any]:
        self.tallies()
        return self.__dict__

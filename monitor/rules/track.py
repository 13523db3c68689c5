"""One series against its own past: finding a shift, dating it, and following it to its end.

The same test runs on every level of the history, so a cliff shows on the finest and a slow drift on a coarser one.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf, log, sqrt

from monitor.rules.gauges import UP, Gauge, Watch
from monitor.rules.history import FANOUT, KEEP, History, Level
from monitor.rules.stats import (
    change_point,
    last_crossing,
    lowest_window,
    mean,
    median,
    noise,
    rms_noise,
    wander,
    z_score,
)

# The newest blocks of a level are tested against those before them.
RECENT = 4
# Standard errors at which a shift is followed, and at which it is believed.
SUSPECT_Z = 3.0
SURE_Z = 5.0
# Values after which a shift that has stopped growing may become the new baseline.
SETTLE_ROWS = 50
# Values for which a level must have been held to count as an outcome's best.
BEST_ROWS = 24
_REFRESH = 16


@dataclass(slots=True)
class Baseline:
    """Values are multiplied by the watch's direction, so that higher is always worse."""

    centre: float
    # The upper edge of ordinary values, which keeps a sawtooth or a two-humped series from passing for a shift.
    edge: float
    sigma: float
    count: int
    # What sizes are shares of.
    scale: float = 1.0

    @property
    def error(self) -> float:
        return self.sigma / sqrt(self.count)


@dataclass(slots=True)
class Shift:
    """A move away from a baseline, which stays frozen for as long as the move lasts."""

    direction: int
    # The last value before the move. Most signals show an update's harm only in the step after it.
    onset_step: int
    baseline: Baseline
    # Values per block on the level where it showed.
    span: int
    onset_row: int = 0


@dataclass(slots=True)
class Track(History):
    key: str = ""
    signal: str = ""
    # The mean of the first few values, from which progress is measured.
    start: float = 0.0
    # How many steps the run had logged when this series began.
    first_row: int = 1
    last_step: int = -1
    shifts: dict[str, Shift] = field(default_factory=dict)

    def add(self, gauge: Gauge, step: int, value: float) -> None:
        """Take in a reading, and start to follow any shift that it reveals."""
        self.rows += 1
        self.last_step = step
        if self.rows <= RECENT:
            self.start += (value - self.start) / self.rows
        for level in self.levels:
            values = level.values
            values.append(value)
            level.steps.append(step)
            level.added += 1
            if len(values) > KEEP:
                del values[0], level.steps[0]
            if level.added % _REFRESH == 0 or len(values) < KEEP or level.low > level.high:
                self._set_limits(gauge, level)
            if not level.low < value < level.high:
                self._search(gauge, level)
            if level.added % FANOUT:
                return
            value, step = _centre(gauge)(values[-FANOUT:]), level.steps[-FANOUT]
            if level is self.levels[-1] and len(self.levels) < gauge.levels:
                self.levels.append(Level(level.span * FANOUT))

    def _set_limits(self, gauge: Gauge, level: Level) -> None:
        level.low, level.high = -inf, inf
        if len(level.values) < gauge.least + RECENT:
            return
        for watch in gauge.watches:
            baseline = self._baseline(
                gauge, _signed(level.values[:-RECENT], watch.direction), watch.direction, level.span
            )
            # A little short of what a shift needs, since the baseline moves on before the next refresh.
            limit = baseline.centre + 0.8 * max(watch.size * baseline.scale, SUSPECT_Z * baseline.sigma / sqrt(RECENT))
            if watch.direction == UP:
                level.high = limit
            else:
                level.low = -limit

    def _search(self, gauge: Gauge, level: Level) -> None:
        recent = _centre(gauge)(level.values[-RECENT:])
        for watch in gauge.watches:
            beyond = recent >= level.high if watch.direction == UP else recent <= level.low
            if beyond and watch.rule not in self.shifts and (shift := self.find(gauge, watch, watch.size, level)):
                self.shifts[watch.rule] = shift

    def _baseline(self, gauge: Gauge, past: list[float], direction: int, span: int, sigma: float = 0) -> Baseline:
        sigma = sigma or noise(past[-KEEP // 2 :])
        if not gauge.outcome:
            ordered = sorted(past)
            return Baseline(ordered[len(past) // 2], ordered[len(past) * 9 // 10], sigma, len(past))
        # The best level that was held for long enough to be known to within about 5%.
        typical = abs(mean(past[-KEEP // 2 :])) + 1e-12
        width = max(gauge.least, min(BEST_ROWS // span, len(past) // 2), round(min(20 * sigma / typical, 6) ** 2))
        width = min(width, len(past))
        first = lowest_window(past, width)
        window = past[first : first + width]
        # The best of many windows flatters, by about the expected maximum of so many errors.
        luck = sigma * sqrt(2 * log(len(past) / width) / width)
        centre = _centre(gauge)(window)
        centre = min(centre + luck, max(centre, _centre(gauge)(past)))
        progress = self.start * direction - centre
        if direction == UP:
            # A loss that has fallen to almost nothing can double without undoing any of the progress.
            scale = max(abs(centre), progress / 4, sigma, 1e-12)
        else:
            # Where rewards can be negative, zero is no floor, and a share of the level alone means nothing.
            single = self.levels[0].values
            spread = noise(single) * (3 if min(single, default=0) < 0 else 1)
            scale = max(abs(centre), progress, -self.start, spread, 1e-12)
        return Baseline(centre, centre, sigma, width, scale)

    def find(self, gauge: Gauge, watch: Watch, size: float, level: Level, z: float = SUSPECT_Z) -> Shift | None:
        """The shift of at least `size` that the newest blocks of `level` show, if any."""
        values = _signed(level.values, watch.direction)
        if len(values) < gauge.least + RECENT:
            return None
        baseline = self._baseline(gauge, values[:-RECENT], watch.direction, level.span)
        recent = _centre(gauge)(values[-RECENT:])
        rise = recent - baseline.centre
        if rise < size * baseline.scale or recent <= baseline.edge:
            return None
        if z_score(rise, baseline.sigma, RECENT, baseline.count) < z:
            return None
        shift = Shift(watch.direction, level.steps[-RECENT], baseline, level.span)
        self.date(gauge, shift, level)
        return shift

    def date(self, gauge: Gauge, shift: Shift, level: Level | None = None) -> None:
        """Estimate the onset, on the finest level that holds it, and take the baseline from before it."""
        level = level or self.covering(shift.onset_step, 12)
        while len(level.values) > RECENT:
            values = _signed(level.values, shift.direction)
            first = lowest_window(values[:-RECENT], 12)
            index = first + change_point(values[first:], min(noise(values[first:]), noise(values[:-RECENT])))
            shift.onset_step = level.steps[index - 1]
            finer = self.covering(shift.onset_step, 12)
            # A drift that showed only in long blocks would be lost in the noise of much shorter ones.
            if finer.span >= level.span or finer.span * FANOUT < shift.span:
                break
            level = finer
        self._take_baseline(gauge, shift)
        if gauge.leeway:
            level = self.covering(shift.onset_step, 0)
            index = last_crossing(_signed(level.values, shift.direction), shift.baseline.centre + gauge.leeway)
            shift.onset_step = max(shift.onset_step, level.steps[max(0, index - 1 - 12 // level.span)])
        shift.onset_row = self.rows - self.rows_since(shift.onset_step + 1)

    def _take_baseline(self, gauge: Gauge, shift: Shift) -> None:
        level = self.covering(shift.onset_step, KEEP // 3)
        values = _signed(level.values, shift.direction)
        count = bisect_left(level.steps, shift.onset_step + 1)
        # A move that began with the run has only its own first part to be compared with.
        if gauge.outcome and count < 12 and len(values) > RECENT:
            halfway = (mean(values[: max(count, 2)]) + mean(values[-RECENT:])) / 2
            count = max(count, min(12, last_crossing(values, halfway) * 2 // 3))
        past = values[: max(count, 2 if gauge.outcome or level.span > 1 else gauge.least)]
        if not past:
            return
        # The noise of one value, as it bears on a mean of many.
        sigma = max(noise(past[-KEEP // 2 :]), wander(past, FANOUT))
        if gauge.outcome and not gauge.robust:
            sigma = max(sigma, rms_noise(past))
        sigma = max(sigma, noise(values) if len(past) < 2 * RECENT else 0) * sqrt(level.span)
        stretches = [(past, level.span)]
        for coarser in self.levels if gauge.outcome else ():
            older = _signed(coarser.until(shift.onset_step)[:-1], shift.direction)
            if coarser.span > level.span and len(older) >= 2 * RECENT:
                stretches.append((older, coarser.span))
            if level.span < coarser.span <= FANOUT**2:
                sigma = max(sigma, wander(older, 1) * sqrt(coarser.span))
        options = [
            (self._baseline(gauge, past, shift.direction, span, sigma / sqrt(span)), span) for past, span in stretches
        ]
        shift.baseline, span = min(options, key=lambda option: option[0].centre + 2 * option[0].error)
        shift.baseline.sigma, shift.baseline.count = sigma, shift.baseline.count * span

    def age(self, shift: Shift) -> int:
        return self.rows - shift.onset_row

    def size(self, gauge: Gauge, shift: Shift, rows: int) -> float:
        """How far the last `rows` values lie from the shift's baseline."""
        recent = shift.direction * _centre(gauge)(self.tail(rows))
        return (recent - shift.baseline.centre) / shift.baseline.scale

    def holds(self, gauge: Gauge, shift: Shift, size: float, rows: int, z: float = SURE_Z) -> bool:
        """Whether the shift has surely stayed at `size` or more for `rows` values, or for more if they are noisy."""
        baseline, centre = shift.baseline, _centre(gauge)
        needed = max(baseline.centre + size * baseline.scale, baseline.edge)
        longest = min(self.age(shift), 8 * rows * shift.span)
        if rows > longest or self.size(gauge, shift, max(rows // 3, 2)) < 0.7 * size:
            return False
        while rows <= longest:
            values = _signed(self.tail(rows), shift.direction)
            half = len(values) // 2
            if centre(values[half:]) < needed and rows > 4 * RECENT:
                return False
            # A short or lucky baseline understates the noise, which the newer values then give away.
            sigma = max(baseline.sigma, noise(values[1:]) * sqrt(rows / len(values)) if gauge.outcome else 0)
            sure = z_score(centre(values) - baseline.centre, sigma, rows, baseline.count) >= z
            if sure and min(centre(values[: half or 1]), centre(values[half:])) >= needed:
                return True
            rows = min(rows + rows // 2 + 1, max(longest, rows + 1))
        return False

    def recovered(self, gauge: Gauge, watch: Watch, shift: Shift, rows: int) -> bool:
        rows = max(rows, RECENT * shift.span)
        if self.age(shift) < rows:
            return False
        return self.size(gauge, shift, rows) < watch.size / 2 and self.size(gauge, shift, rows // 2) < watch.size

    def growth(self, gauge: Gauge, shift: Shift) -> float:
        """The share of the shift that came after its first half: 0 for a step, about a half for a steady drift."""
        values = _signed(self.since(shift.onset_step + 1), shift.direction)
        if len(values) < RECENT:
            return 0.0
        centre, quarter = _centre(gauge), len(values) // 4
        earlier, later = centre(values[quarter : 2 * quarter]), centre(values[-quarter:])
        return (later - earlier) / max(later - shift.baseline.centre, 1e-12)

    def settled(self, gauge: Gauge, shift: Shift) -> bool:
        if self.age(shift) < max(SETTLE_ROWS, min(shift.onset_row // 8, 500)) + 2 * RECENT * shift.span:
            return False
        values = _signed(self.since(shift.onset_step + 1), shift.direction)
        third = max(1, len(values) // 3)
        earlier, later = mean(values[-2 * third : -third] or values), mean(values[-third:])
        return later - earlier < 0.05 * (later - shift.baseline.centre) or later <= earlier


def _centre(gauge: Gauge) -> Callable[[Sequence[float]], float]:
    return median if gauge.robust else mean


def _signed(values: list[float], direction: int) -> list[float]:
    return values if direction == UP else [-value for value in values]

"""A series' past in bounded memory: recent values one by one, older ones in ever longer blocks."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field

# Each level's blocks span this many of the level below.
FANOUT = 4
# Blocks kept on each level.
KEEP = 48


@dataclass(slots=True)
class Level:
    # Logged values per block.
    span: int
    # Each block's first step, and its mean or median.
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    added: int = 0
    # A block between these cannot be part of a shift, which spares nearly every step the search for one.
    low: float = 0.0
    high: float = -1.0

    @property
    def rows(self) -> int:
        return len(self.values) * self.span

    def until(self, step: int) -> list[float]:
        """The blocks that start before `step`."""
        return self.values[: bisect_left(self.steps, step)]


@dataclass(slots=True)
class History:
    levels: list[Level] = field(default_factory=lambda: [Level(1)])
    rows: int = 0

    def tail(self, rows: int) -> list[float]:
        """About the last `rows` values, from the finest level that reaches so far back."""
        level = self.levels[0]
        for coarser in self.levels[1:]:
            if rows <= level.rows or coarser.rows <= level.rows:
                break
            level = coarser
        return level.values[-max(1, rows // level.span) :]

    def covering(self, step: int, margin: int) -> Level:
        """The finest level that has `margin` blocks before `step`, or that has all there is."""
        level = self.levels[0]
        for coarser in self.levels[1:]:
            if bisect_right(level.steps, step) > margin or coarser.rows <= level.rows:
                break
            level = coarser
        return level

    def before(self, step: int, blocks: int) -> list[float]:
        return self.covering(step, blocks // 2).until(step)[-blocks:]

    def since(self, step: int) -> list[float]:
        """The blocks from `step` on, or at least the newest value."""
        level = self.covering(step, 0)
        return level.values[bisect_left(level.steps, step) :] or self.levels[0].values[-1:]

    def rows_since(self, step: int) -> int:
        level = self.covering(step, 0)
        unmerged = sum(finer.added % FANOUT * finer.span for finer in self.levels if finer.span < level.span)
        return (len(level.steps) - bisect_left(level.steps, step)) * level.span + unmerged

    def forget(self, first_step: int, last_step: int) -> None:
        """Drop every block that overlaps these steps, so that they are no part of any later baseline."""
        for level in self.levels:
            start = max(0, bisect_left(level.steps, first_step + 1) - 1)
            end = bisect_left(level.steps, last_step + 1)
            del level.steps[start:end], level.values[start:end]
            level.added, level.low, level.high = 0, 0.0, -1.0

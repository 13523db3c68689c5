"""A log's steps, sorted into attempts: a restart branches from a step, while a late line is just late."""

import heapq
import itertools
import math
from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from monitor.logs.entries import Entry, LogError, Reading
from monitor.logs.files import read_entries


class Part(NamedTuple):
    """An entry as it is kept: packed numbers, and keys that it shares with every entry like it."""

    step: int
    keys: tuple[str, ...]
    numbers: "array[float]"
    time: float | None


@dataclass(eq=False)
class Attempt:
    number: int
    # Steps up to `branch_step` are the parent's.
    parent: "Attempt | None" = None
    branch_step: int = -1
    parts: dict[int, list[Part]] = field(default_factory=dict)

    def steps(self, upto: float = math.inf) -> Iterator[tuple[int, dict[str, Sequence[float]]]]:
        """Its own steps in order, each key with every value logged for it."""
        for step in sorted(self.parts):
            if step > upto:
                return
            first, *others = self.parts[step]
            values: dict[str, Sequence[float]] = dict(zip(first.keys, zip(first.numbers), strict=True))
            later: dict[str, list[float]] = {}
            for part in others:
                for key, value in zip(part.keys, part.numbers, strict=True):
                    later.setdefault(key, []).append(value)
            for key, more in later.items():
                values[key] = (*values.get(key, ()), *more)
            yield step, values

    def lineage(self) -> list[tuple["Attempt", float]]:
        """The attempts whose steps lead up to this one's, oldest first, each with the last step that counts."""
        chain: list[tuple[Attempt, float]] = [(self, math.inf)]
        while parent := chain[-1][0].parent:
            chain.append((parent, chain[-1][0].branch_step))
        return chain[::-1]

    def owner_of(self, step: int) -> "Attempt":
        owner = self
        while owner.parent and step <= owner.branch_step:
            owner = owner.parent
        return owner


class Log:
    """Takes entries in the file's order. `placed` only ever grows, however the file goes on."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.attempts = [Attempt(1)]
        self.placed: list[tuple[Attempt, Part]] = []
        # For each set of keys, its one shared copy and the signals among them.
        self._layouts: dict[tuple[str, ...], tuple[tuple[str, ...], frozenset[str]]] = {}
        # The steps of the current lineage that have a signal.
        self._steps: list[int] = []
        # Entries of an earlier step: the start of a restart, or stragglers. The next step tells.
        self._held: list[Part] = []
        # Entries without a signal, such as validation, wait until training has reached their step.
        self._waiting: list[tuple[int, int, Part]] = []
        self._order = itertools.count()

    def read(self, path: Path, wait: Callable[[], bool] | None = None) -> "Log":
        for entry in read_entries(path, self.reading, wait):
            self._add(entry)
        if self._held:
            self._release(restart=self._contradicts(self._held[0]))
        self._flush(math.inf)
        if not self.placed:
            raise LogError(" ".join(["has no training metrics in a known format.", *self.reading.notes.values()]))
        return self

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for keys in self._layouts for key in keys))

    @property
    def has_signals(self) -> bool:
        return bool(self._steps)

    @property
    def longest(self) -> int:
        """The most steps that one attempt logged itself, or that lead up to the last one's end."""
        return max(len(self._steps), *(len(attempt.parts) for attempt in self.attempts))

    def _add(self, entry: Entry) -> None:
        assert entry.step is not None
        keys, signals = self._layout(tuple(entry.values))
        part = Part(entry.step, keys, array("d", entry.values.values()), entry.time)
        last = self._steps[-1] if self._steps else -1
        if not signals:
            if part.step == last and not self._held:
                self._place(part)
            else:
                heapq.heappush(self._waiting, (part.step, next(self._order), part))
            return
        if self._held and part.step != self._held[0].step:
            self._release(restart=self._held[0].step < part.step <= last)
            last = self._steps[-1]
        if self._held or (part.step < last and self._goes_back(part, signals)):
            self._held.append(part)
        else:
            self._accept(part)

    def _layout(self, keys: tuple[str, ...]) -> tuple[tuple[str, ...], frozenset[str]]:
        if (layout := self._layouts.get(keys)) is None:
            layout = self._layouts[keys] = keys, frozenset(filter(self.reading.signal, keys))
        return layout

    def _logged(self, step: int) -> dict[str, float]:
        # The last few are enough to compare with, even where a step has a row for each sample.
        parts = self.attempts[-1].owner_of(step).parts.get(step, [])[-64:]
        return {key: value for part in parts for key, value in zip(part.keys, part.numbers, strict=True)}

    def _contradicts(self, part: Part) -> bool:
        logged = self._logged(part.step)
        pairs = zip(part.keys, part.numbers, strict=True)
        repeats_a_signal = not self._layout(part.keys)[1].isdisjoint(logged)
        return repeats_a_signal and any(key in logged and not _same(logged[key], value) for key, value in pairs)

    def _goes_back(self, part: Part, signals: frozenset[str]) -> bool:
        """Whether an earlier step's entry does more than repeat a line, add keys or fill a hole."""
        steps = self._steps
        at = bisect_left(steps, part.step)
        if steps[at] == part.step:
            return self._contradicts(part)
        in_a_hole = at > 0 and steps[at] - steps[at - 1] > min(b - a for a, b in itertools.pairwise(steps[-8:]))
        return not in_a_hole and not signals.isdisjoint(self._logged(steps[at]))

    def _release(self, *, restart: bool) -> None:
        held, self._held = self._held, []
        if restart:
            branch = held[0].step - 1
            self._flush(branch)
            del self._steps[bisect_right(self._steps, branch) :]
            self.attempts.append(Attempt(len(self.attempts) + 1, self.attempts[-1].owner_of(branch), branch))
        for part in held:
            self._accept(part)

    def _accept(self, part: Part) -> None:
        steps = self._steps
        if not steps or part.step > steps[-1]:
            steps.append(part.step)
        elif steps[bisect_left(steps, part.step)] != part.step:
            insort(steps, part.step)
        self._flush(steps[-1])
        self._place(part)

    def _flush(self, upto: float) -> None:
        while self._waiting and self._waiting[0][0] <= upto:
            self._place(heapq.heappop(self._waiting)[2])

    def _place(self, part: Part) -> None:
        owner = self.attempts[-1].owner_of(part.step)
        if part.step in owner.parts:
            logged, values = self._logged(part.step), dict(zip(part.keys, part.numbers, strict=True))
            repeated = [key for key in self._layout(part.keys)[1] or part.keys if key in logged]
            # A second copy of a line, as each rank may write, adds only what is new. A second update adds it all.
            if all(_same(logged[key], values[key]) for key in repeated):
                values = {key: value for key, value in values.items() if key not in logged}
                if not values:
                    return
                part = part._replace(keys=self._layout(tuple(values))[0], numbers=array("d", values.values()))
        owner.parts.setdefault(part.step, []).append(part)
        self.placed.append((owner, part))


def _same(one: float, other: float) -> bool:
    return one == other or (math.isnan(one) and math.isnan(other))

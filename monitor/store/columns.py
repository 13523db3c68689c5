"""Turning a block's rows into one packed column for each series."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

import numpy as np

from monitor.store import codec
from monitor.store.codec import Floats, Ints
from monitor.store.rows import Piece, Row, Table
from monitor.store.thinning import summarise_counts, thin

BLOCK_RECORDS = 512
# For each `BLOCK_RECORDS` records.
SUMMARY_POINTS = 34


class BlockContents:
    def __init__(self, pieces: Sequence[Piece]) -> None:
        # Each with the position of its first record in the block.
        self._rows: list[tuple[int, Row]] = []
        self._tables: list[tuple[int, Table]] = []
        steps: list[int] = []
        times: list[float] = []
        for piece in pieces:
            if isinstance(piece, Row):
                self._rows.append((len(steps), piece))
                steps.append(piece.step)
                times.append(piece.time)
            else:
                self._tables.append((len(steps), piece))
                steps += piece.steps
                times += piece.times
        self._steps, self._times = np.array(steps, np.int64), np.array(times, np.float64)

    def index(self) -> bytes:
        """Each record's step and time."""
        return codec.pack_words(np.diff(self._steps, prepend=0), self._times) if len(self._steps) else b""

    def columns(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """Each series' kind and name, and its fields in `tables.Column`."""
        for name, positions, values in self._points():
            steps = self._steps[positions]
            points = SUMMARY_POINTS * max(1, min(len(values), len(self._steps)) // BLOCK_RECORDS)
            summary = codec.pack_summary(*thin(steps, values, points))
            yield "values", name, _fields(steps, codec.pack_points(positions, steps, values), summary)
        for name, (places, counts) in self._by_name("histograms").items():
            steps, table = self._steps[places], np.array(counts, np.int64)
            yield "histograms", name, _fields(steps, codec.pack_counts(steps, table), summarise_counts(steps, table))
        for name, (places, items) in self._by_name("details").items():
            steps = self._steps[places]
            yield "details", name, _fields(steps, codec.pack_object(list(zip(steps.tolist(), items, strict=True))))

    def _points(self) -> Iterator[tuple[str, Ints, Floats]]:
        parts: dict[str, list[tuple[Ints, Floats]]] = defaultdict(list)
        for name, (places, items) in self._by_name("values").items():
            positions, values = np.array(places), np.fromiter(chain.from_iterable(items), np.float64)
            if len(values) > len(items):
                positions = positions.repeat([len(item) for item in items])
            parts[name].append((positions, values))
        for start, table in self._tables:
            positions = np.arange(start, start + len(table.steps))
            for name, column in table.values.items():
                parts[name].append((positions, np.asarray(column)))
        for name, found in parts.items():
            positions, values = map(np.concatenate, zip(*found, strict=True))
            order = positions.argsort(kind="stable") if len(found) > 1 else slice(None)
            yield name, positions[order], values[order]

    def _by_name(self, kind: str) -> dict[str, tuple[list[int], list[Any]]]:
        columns: dict[str, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
        # Neighbours mostly have the same names, and are then turned into columns at a stroke.
        for names, alike in groupby(self._rows, lambda placed: tuple(getattr(placed[1], kind))):
            places, rows = zip(*alike, strict=True)
            for name, column in zip(
                names, zip(*(getattr(row, kind).values() for row in rows), strict=True), strict=True
            ):
                columns[name][0].extend(places)
                columns[name][1].extend(column)
        return columns


def _fields(steps: Ints, data: bytes, summary: bytes = b"") -> dict[str, Any]:
    return {"first_step": int(steps.min()), "last_step": int(steps.max()), "summary": summary, "data": data}

"""Step records on their way to the rules and the store: a row each, or many in a table."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trainer_agent.delivery.tables import fetch
from trainer_agent.protocol import Record, StepRecord, TableRecord

# Fewer rows are quicker one by one.
SHORTEST_TABLE = 8


class Row(NamedTuple):
    step: int
    time: float
    values: Mapping[str, Sequence[float]]
    histograms: dict[str, list[int]]
    details: dict[str, Any]


class Table:
    """Rows in order of step, with one value for each of the same names. `values` has them as columns."""

    def __init__(self, record: TableRecord) -> None:
        self.steps, self.times, self.step = record.steps, record.times, record.steps[0]
        numbers, width = memoryview(record.numbers).cast("d"), len(record.names)
        self.values: dict[str, Sequence[float]] = {name: numbers[at::width] for at, name in enumerate(record.names)}
        self.histograms: dict[str, list[int]] = {}
        self.details: dict[str, Any] = {}


type Piece = Row | Table


def pieces_of(records: Iterable[Record], furthest: int) -> list[Piece]:
    """No table has a step before `furthest`, or before any that precedes it."""
    pieces: list[Piece] = []
    for record in records:
        if isinstance(record, StepRecord):
            values = record.values
            if not all(values.values()):
                values = {name: series for name, series in values.items() if series}
            pieces.append(Row(record.step, record.time, values, record.histograms, record.details))
            furthest = max(furthest, record.step)
        elif isinstance(record, TableRecord):
            steps, names = record.steps, record.names
            regular = len(steps) >= SHORTEST_TABLE and len(set(names)) == len(names)
            if regular and furthest <= steps[0] and steps == sorted(steps):
                pieces.append(Table(record))
            else:
                pieces += _split(record)
            furthest = max([furthest, *steps])
    return pieces


def each_row(
    pieces: Iterable[Piece], *, last: int | None = None, needed: Callable[[Iterable[str]], Iterable[str]] = iter
) -> Iterator[Row]:
    """Of a table, only the `last` so many rows, and only the names that are `needed`."""
    for piece in pieces:
        if isinstance(piece, Row):
            yield piece
            continue
        part, names = slice(last and -last, None), tuple(needed(piece.values))
        columns = [zip(piece.values[name][part]) for name in names]
        for step, time, *values in zip(piece.steps[part], piece.times[part], *columns, strict=True):
            yield Row(step, time, dict(zip(names, values, strict=True)), {}, {})


def count_rows(pieces: Iterable[Piece]) -> int:
    return sum(1 if isinstance(piece, Row) else len(piece.steps) for piece in pieces)


def _split(record: TableRecord) -> Iterator[Row]:
    names, width, numbers = tuple(record.names), len(record.names), memoryview(record.numbers).cast("d")
    for index, (step, time) in enumerate(zip(record.steps, record.times, strict=True)):
        yield Row(step, time, fetch([(names, numbers[index * width : (index + 1) * width])]), {}, {})

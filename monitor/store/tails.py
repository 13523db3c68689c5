"""Series and histograms from the records that are not packed yet."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgpack import Unpacker
from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from monitor.store.codec import Floats, Ints
from monitor.store.memo import RunMemo
from monitor.store.rows import Row
from monitor.store.selecting import NO_POINTS, Points, within
from monitor.store.tables import Attempt, Tail

_TAIL = select(Tail.data).where(Tail.attempt_id == bindparam("attempt_id")).order_by(Tail.number)
_SINCE = _TAIL.where(Tail.number >= bindparam("number"))
_IN_RANGE = _TAIL.where(Tail.last_step >= bindparam("first"), Tail.first_step <= bindparam("last"))
_NAME_BYTES = 150


class Values(NamedTuple):
    numbers: dict[str, int]
    # For each value, the number of its series.
    series: Ints
    steps: Ints
    values: Floats


_NONE = Values({}, NO_POINTS[0], *NO_POINTS)


def read_tail(
    db: Session, attempt: Attempt, names: list[str], first: int, last: int, memo: RunMemo | None
) -> Iterator[tuple[str, Points]]:
    if not attempt.tail_bytes:
        return
    tail = _remembered(db, attempt, memo) if memo else _extended(_NONE, _in_range(db, attempt, first, last))
    for name in names:
        if name in tail.numbers:
            own = np.flatnonzero(tail.series == tail.numbers[name])
            yield name, within(tail.steps[own], tail.values[own], first, last)


def read_tail_counts(
    db: Session, attempt: Attempt, names: Sequence[str], first: int, last: int
) -> Iterator[tuple[str, Ints, Ints]]:
    def named(rows: Unpacker) -> dict[str, Sequence[int]]:
        found = {}
        for _ in range(rows.read_map_header()):
            if (name := rows.unpack()) in names:
                found[name] = rows.unpack()
            else:
                rows.skip()
        return found

    if attempt.tail_bytes:
        rows = list(_field(_in_range(db, attempt, first, last), "histograms", named))
        for name in names:
            if found := [(step, counts[name]) for step, counts in rows if name in counts and first <= step <= last]:
                steps, counts = zip(*found, strict=True)
                yield name, np.array(steps), np.fromiter(chain(*counts), np.int64).reshape(len(steps), -1)


def _in_range(db: Session, attempt: Attempt, first: int, last: int) -> Iterable[bytes]:
    return db.scalars(_IN_RANGE, {"attempt_id": attempt.id, "first": first, "last": last})


def _remembered(db: Session, attempt: Attempt, memo: RunMemo) -> Values:
    """The memo holds the values of the records from number `start` up to `end`."""
    start, end, tail = memo.get(attempt.id) or (None, 0, _NONE)
    if start != attempt.packed:
        start, end, tail = attempt.packed, attempt.packed, _NONE
    if end < attempt.samples:
        tail = _extended(tail, db.connection().scalars(_SINCE, {"attempt_id": attempt.id, "number": end}))
        size = sum(each.nbytes for each in tail[1:]) + _NAME_BYTES * len(tail.numbers)
        memo.put((start, attempt.samples, tail), size, attempt.id)
    return tail


def _extended(tail: Values, blobs: Iterable[bytes]) -> Values:
    rows = list(_field(blobs, "values", Unpacker.unpack))
    names = list(chain.from_iterable(values for _, values in rows))
    items = list(chain.from_iterable(values.values() for _, values in rows))
    numbers = {name: number for number, name in enumerate(tail.numbers | dict.fromkeys(names))}
    lengths = np.fromiter(map(len, items), np.int64)
    added = (
        np.fromiter(map(numbers.__getitem__, names), np.int64).repeat(lengths),
        np.array([step for step, _ in rows], np.int64).repeat([len(values) for _, values in rows]).repeat(lengths),
        np.fromiter(chain.from_iterable(items), np.float64),
    )
    return Values(numbers, *(np.concatenate(pair) for pair in zip(tail[1:], added, strict=True)))


def _field[T](blobs: Iterable[bytes], wanted: str, read: Callable[[Unpacker], T]) -> Iterator[tuple[int, T]]:
    """Each row's step, and what `read` makes of one other field. The rest is passed over, which is far quicker."""
    for blob in blobs:
        rows = Unpacker(use_list=False, read_size=len(blob))
        rows.feed(blob)
        for _ in range(rows.read_array_header()):
            rows.read_array_header()
            step = rows.unpack()
            for name in Row._fields[1:]:
                if name == wanted:
                    yield step, read(rows)
                else:
                    rows.skip()

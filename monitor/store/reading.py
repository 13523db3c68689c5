"""Reading series back along a lineage."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from sqlalchemy import and_, bindparam, case, func, select
from sqlalchemy.orm import Session

from monitor.store import codec
from monitor.store.codec import Ints
from monitor.store.columns import BLOCK_RECORDS, SUMMARY_POINTS
from monitor.store.memo import RunMemo
from monitor.store.rows import Row
from monitor.store.runs import Stretch
from monitor.store.selecting import COLUMNS_IN_RANGE, NO_POINTS, Points, naming, within
from monitor.store.summaries import read_extremes
from monitor.store.tables import Attempt, Block, Column, Series
from monitor.store.tails import read_tail, read_tail_counts
from monitor.store.thinning import thin
from monitor.store.writing import tail_rows
from trainer_agent.protocol import MAX_STEP

_DATA = COLUMNS_IN_RANGE.add_columns(Column.data)
_DATA_BACKWARDS = _DATA.order_by(None).order_by(Series.name.desc(), Column.block.desc())
_SUMMARY_WILL_DO = and_(
    func.length(Column.summary) > 0,
    Column.first_step >= bindparam("first"),
    Column.last_step <= bindparam("last"),
    Column.last_step - Column.first_step <= bindparam("span"),
)
_COUNTS = COLUMNS_IN_RANGE.add_columns(case((_SUMMARY_WILL_DO, Column.summary), else_=Column.data))


def read_series(
    db: Session,
    stretches: Sequence[Stretch],
    names: Sequence[str],
    first_step: int = 0,
    last_step: int = MAX_STEP,
    points: int | None = None,
    memo: RunMemo | None = None,
) -> dict[str, Points]:
    """Each series in order of step: whole, or thinned to at most `points`.

    Only a transaction that writes nothing may give a `memo`. Without one, thinning reads every point.
    """
    pieces: dict[str, list[Points]] = {name: [NO_POINTS] for name in names}
    names, summarised = list(pieces), _records(stretches, first_step, last_step) / BLOCK_RECORDS * SUMMARY_POINTS
    for attempt, end in _reaching(stretches, first_step, last_step) if names else ():
        if memo and points is not None and summarised > 2 * points:
            packed = read_extremes(db, attempt, names, first_step, end, memo)
        else:
            packed = _read_packed(db, attempt, names, first_step, end)
        for name, found in chain(packed, read_tail(db, attempt, names, first_step, end, memo)):
            pieces[name].append(found)
    return {name: _joined(parts, points) for name, parts in pieces.items()}


def read_histograms(
    db: Session, stretches: Sequence[Stretch], names: Sequence[str], first_step: int, last_step: int, width: int = 1
) -> Iterator[tuple[str, Ints, Ints]]:
    """Steps and their rows of counts, a block at a time. A row may add up earlier steps too, far fewer than `width`."""
    for attempt, end in _reaching(stretches, first_step, last_step):
        parameters = naming(attempt, "histograms", names, first=first_step, last=end, span=2 * width)
        for name, data in db.connection().execute(_COUNTS, parameters) if attempt.blocks else ():
            yield name, *within(*codec.unpack_counts(data), first_step, end)
        yield from read_tail_counts(db, attempt, names, first_step, end)


def read_details(
    db: Session, stretches: Sequence[Stretch], name: str, first_step: int, last_step: int, limit: int
) -> list[tuple[int, Any]]:
    """The last `limit` in the range."""
    found: list[tuple[int, Any]] = []
    for attempt, end in reversed(_reaching(stretches, first_step, last_step)):
        if len(found) >= limit:
            break
        found[:0] = [
            (row.step, row.details[name]) for row in tail_rows(db, attempt, first_step, end) if name in row.details
        ]
        with db.connection().execute(
            _DATA_BACKWARDS, naming(attempt, "details", [name], first=first_step, last=end)
        ) as blocks:
            while len(found) < limit and (block := blocks.fetchone()):
                found[:0] = [
                    (step, item) for step, item in codec.unpack_object(block.data) if first_step <= step <= end
                ]
    return found[-limit:]


def read_rows(db: Session, attempt: Attempt, first_block: int = 0) -> Iterator[Row]:
    """The attempt's records as they arrived, with their values only."""
    for number in range(first_block, attempt.blocks):
        data = db.scalar(select(Block.data).where(Block.attempt_id == attempt.id, Block.number == number))
        if not data:
            continue
        steps, times = codec.unpack_words(data, 2)
        pairs = zip(steps.cumsum().tolist(), times.view("<f8").tolist(), strict=True)
        rows = [Row(step, time, {}, {}, {}) for step, time in pairs]
        of_block = (Column.attempt_id == attempt.id, Column.block == number, Series.kind == "values")
        for name, column in db.execute(select(Series.name, Column.data).join(Series).where(*of_block)):
            positions, _, values = codec.unpack_points(column)
            for position, value in zip(positions.tolist(), values.tolist(), strict=True):
                rows[position].values.setdefault(name, []).append(value)
        yield from rows
    yield from tail_rows(db, attempt)


def _reaching(stretches: Sequence[Stretch], first_step: int, last_step: int) -> list[Stretch]:
    """Those that do not end before the range, cut off at its end."""
    return [Stretch(attempt, min(end, last_step)) for attempt, end in stretches if min(end, last_step) >= first_step]


def _read_packed(
    db: Session, attempt: Attempt, names: list[str], first: int, last: int
) -> Iterator[tuple[str, Points]]:
    if attempt.blocks:
        for name, data in db.connection().execute(_DATA, naming(attempt, "values", names, first=first, last=last)):
            yield name, within(*codec.unpack_points(data)[1:], first, last)


def _records(stretches: Sequence[Stretch], first_step: int, last_step: int) -> float:
    """About how many step records lie in the range."""
    total = 0.0
    for attempt, end in stretches:
        overlap = min(end, last_step, attempt.step) - max(first_step - 1, attempt.branch_step)
        total += attempt.packed * max(0, overlap) / max(1, attempt.step - attempt.branch_step)
    return total


def _joined(parts: list[Points], points: int | None) -> Points:
    steps, values = np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])
    if (steps[1:] < steps[:-1]).any():
        order = np.argsort(steps, kind="stable")
        steps, values = steps[order], values[order]
    return (steps, values) if points is None else thin(steps, values, points)

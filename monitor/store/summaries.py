"""The extremes of packed series, from their columns' summaries."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from sqlalchemy import bindparam
from sqlalchemy.orm import Session

from monitor.store import codec
from monitor.store.codec import Floats, Ints
from monitor.store.memo import RunMemo
from monitor.store.selecting import COLUMNS, NO_POINTS, Points, naming, within
from monitor.store.tables import Attempt, Column

# A step and a value.
_POINT_BYTES = 16
_DATA = COLUMNS.add_columns(Column.data, Column.block).where(Column.block.in_(bindparam("blocks", expanding=True)))
_SUMMARIES = COLUMNS.add_columns(Column.summary, Column.block, Column.first_step, Column.last_step).where(
    Column.block >= bindparam("block")
)


class Summaries(NamedTuple):
    """One series' summaries in an attempt's first `blocks` blocks."""

    blocks: int
    # For each column: its block, first step, last step and how many of the points are its own.
    columns: Ints
    steps: Ints
    values: Floats


_NONE = Summaries(0, np.empty((0, 4), np.int64), *NO_POINTS)


def read_extremes(
    db: Session, attempt: Attempt, names: list[str], first: int, last: int, memo: RunMemo
) -> Iterator[tuple[str, Points]]:
    """A column that the range cuts is read whole, since its extremes may lie outside."""
    cut: dict[str, list[int]] = {}
    for name, known in _summaries(db, attempt, names, memo).items():
        blocks, firsts, lasts, sizes = known.columns.T
        # Another thread may have remembered blocks that this transaction still sees as a tail.
        wanted = (lasts >= first) & (firsts <= last) & (blocks < attempt.blocks)
        inside = wanted & (firsts >= first) & (lasts <= last)
        kept = slice(None) if inside.all() else inside.repeat(sizes)
        yield name, (known.steps[kept], known.values[kept])
        if numbers := blocks[wanted & ~inside].tolist():
            cut[name] = numbers
    if cut:
        parameters = naming(attempt, "values", list(cut)) | {"blocks": sorted({*chain(*cut.values())})}
        for name, data, block in db.connection().execute(_DATA, parameters).all():
            if block in cut[name]:
                yield name, within(*codec.unpack_points(data)[1:], first, last)


def _summaries(db: Session, attempt: Attempt, names: list[str], memo: RunMemo) -> dict[str, Summaries]:
    known: dict[str, Summaries] = {name: memo.get(attempt.id, name) or _NONE for name in names}
    behind = defaultdict(list)
    for name, each in known.items():
        if each.blocks < attempt.blocks:
            behind[each.blocks].append(name)
    for block, alike in behind.items():
        rows: dict[str, list[tuple[bytes, int, int, int]]] = {name: [] for name in alike}
        for row in db.connection().execute(_SUMMARIES, naming(attempt, "values", alike) | {"block": block}).all():
            rows[row[0]].append(row[1:])
        for name, new in rows.items():
            columns = np.array([(*place, len(summary) // _POINT_BYTES) for summary, *place in new], np.int64)
            added = columns.reshape(-1, 4), *codec.unpack_summary(b"".join(row[0] for row in new))
            arrays = [np.concatenate(pair) for pair in zip(known[name][1:], added, strict=True)]
            known[name] = Summaries(attempt.blocks, *arrays)
            memo.put(known[name], sum(each.nbytes for each in arrays), attempt.id, name)
    return known

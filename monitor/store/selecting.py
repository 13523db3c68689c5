"""Picking out columns and points, for the readers of series."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import bindparam, select

from monitor.store.codec import Floats, Ints
from monitor.store.tables import Attempt, Column, Series

type Points = tuple[Ints, Floats]
NO_POINTS: Points = np.empty(0, np.int64), np.empty(0)

# Built once, since that takes longer than running them. `naming` gives their parameters.
COLUMNS = (
    select(Series.name)
    .join(Column)
    .where(Series.run_id == bindparam("run_id"), Series.kind == bindparam("kind"))
    .where(Series.name.in_(bindparam("names", expanding=True)), Column.attempt_id == bindparam("attempt_id"))
    .order_by(Series.name, Column.block)
)
COLUMNS_IN_RANGE = COLUMNS.where(Column.last_step >= bindparam("first"), Column.first_step <= bindparam("last"))


def naming(attempt: Attempt, kind: str, names: Sequence[str], **more: int) -> dict[str, Any]:
    return {"run_id": attempt.run_id, "attempt_id": attempt.id, "kind": kind, "names": names, **more}


def within(steps: Ints, items: NDArray[Any], first: int, last: int) -> tuple[Ints, NDArray[Any]]:
    inside = (steps >= first) & (steps <= last)
    return (steps, items) if inside.all() else (steps[inside], items[inside])

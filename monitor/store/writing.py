"""Storing step records: first in an attempt's tail, then, once there are enough, as a block of packed columns."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import msgpack
from sqlalchemy import delete, insert, select
from sqlalchemy.orm import Session

from monitor.store import codec
from monitor.store.columns import BLOCK_RECORDS, BlockContents
from monitor.store.rows import Piece, Row, count_rows, each_row
from monitor.store.tables import Attempt, Block, Column, Series, Tail
from trainer_agent.protocol import MAX_SERIES, MAX_STEP

BLOCK_BYTES = 4 << 20
KINDS = ("values", "histograms", "details")


def series_ids(db: Session, run_id: str) -> dict[tuple[str, str], int]:
    rows = db.execute(select(Series.kind, Series.name, Series.id).where(Series.run_id == run_id))
    return {(kind, name): number for kind, name, number in rows}


def register(db: Session, run_id: str, rows: Sequence[Piece], known: defaultdict[str, set[str]]) -> list[str]:
    """Give new series their ids, and add them to `known` by kind. Those past the limit are taken out and returned."""
    if all(getattr(row, kind).keys() <= known[kind] for row in rows for kind in KINDS):
        return []
    names = {(kind, name) for kind in KINDS for name in set().union(*map(attrgetter(kind), rows))}
    stored = series_ids(db, run_id).keys()
    new, room = sorted(names - stored), max(0, MAX_SERIES - len(stored))
    if new[:room]:
        db.execute(insert(Series), [{"run_id": run_id, "kind": kind, "name": name} for kind, name in new[:room]])
    for kind, name in [*stored, *new[:room]]:
        known[kind].add(name)
    if refused := set(new[room:]):
        for row in rows:
            for kind in KINDS:
                for name in [name for name in getattr(row, kind) if (kind, name) in refused]:
                    del getattr(row, kind)[name]
    return [name for _, name in new[room:]]


def append(db: Session, attempt: Attempt, pieces: list[Piece], engine_state: Callable[[], Any], *, seal: bool) -> None:
    """Store registered rows. `engine_state` gives the rules' state after them; `seal` ends the block now."""
    number, attempt.samples = attempt.samples, attempt.samples + count_rows(pieces)
    # Runs that start together and keep step would all make their blocks at once, so the first is of any length.
    length = BLOCK_RECORDS - (0 if attempt.blocks else zlib.crc32(attempt.id.encode()) % BLOCK_RECORDS)
    if not seal and attempt.samples - attempt.packed < length and attempt.tail_bytes < BLOCK_BYTES:
        if rows := list(each_row(pieces)):
            data, span = msgpack.packb(rows), [row.step for row in rows]
            tail = {"number": number, "first_step": min(span), "last_step": max(span), "data": data}
            db.add(Tail(attempt_id=attempt.id, **tail))
            attempt.tail_bytes += len(data)
        return
    contents = BlockContents([*tail_rows(db, attempt), *pieces])
    block = {"attempt_id": attempt.id, "number": attempt.blocks, "step": attempt.step}
    db.execute(insert(Block), [block | {"data": contents.index(), "engine": codec.pack_object(engine_state())}])
    ids, place = series_ids(db, attempt.run_id), {"attempt_id": attempt.id, "block": attempt.blocks}
    columns = [{"series_id": ids[kind, name], **place, **fields} for kind, name, fields in contents.columns()]
    if columns:
        db.execute(insert(Column), columns)
    db.execute(delete(Tail).where(Tail.attempt_id == attempt.id), execution_options={"synchronize_session": False})
    attempt.packed, attempt.tail_bytes, attempt.blocks = attempt.samples, 0, attempt.blocks + 1


def tail_rows(db: Session, attempt: Attempt, first_step: int = 0, last_step: int = MAX_STEP) -> list[Row]:
    if not attempt.tail_bytes:
        return []
    overlapping = (Tail.attempt_id == attempt.id, Tail.last_step >= first_step, Tail.first_step <= last_step)
    blobs = db.scalars(select(Tail.data).where(*overlapping).order_by(Tail.number))
    return [Row(*row) for blob in blobs for row in msgpack.unpackb(blob) if first_step <= row[0] <= last_step]

"""Backup and restore. A backup of either kind of database is one SQLite file, so it also moves data between them."""

import shutil
import tempfile
from pathlib import Path

from sqlalchemy import URL, func, insert, select, text, update
from sqlalchemy.orm import Session

from monitor.commands import fail_open_commands
from monitor.errors import Conflict, Invalid
from monitor.store.database import Database
from monitor.store.runs import OPEN_COMMAND
from monitor.store.tables import Base, Command, Event, Notification, Run, Target, Token

# The queue of notifications is left out: by the time of a restore they have all been sent.
_TABLES = [
    each for each in Base.metadata.sorted_tables if each.name not in (Notification.__tablename__, Target.__tablename__)
]
_SQLITE_HEADER = b"SQLite format 3\0"
_ROWS_AT_ONCE = 200


def back_up(database: Database, path: Path) -> int:
    """Write the database as of one moment, while collectors go on. Returns the number of runs."""
    if path.exists():
        raise Conflict(f"{path} exists; a backup replaces nothing")
    # Only a whole backup ever has the name.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        partial = Path(folder, "backup")
        copy = _open(partial)
        try:
            with database.read() as source, copy.write() as target:
                _copy(source, target)
                count = _count(target, Run)
        finally:
            copy.close()
        partial.rename(path)
    return count


def restore(database: Database, path: Path) -> int:
    """Fill an empty database, in one transaction. Returns the number of runs."""
    with path.open("rb") as file:
        if file.read(len(_SQLITE_HEADER)) != _SQLITE_HEADER:
            raise Invalid(f"{path} is not a Steadyrun backup")
    # An older backup is migrated first, and the file itself must stay as it is.
    with tempfile.TemporaryDirectory() as folder:
        copy = _open(Path(shutil.copyfile(path, Path(folder, path.name))), create=False)
        try:
            with copy.read() as source, database.write() as target:
                if not database.sqlite:
                    target.execute(text(f"LOCK TABLE {', '.join(each.name for each in _TABLES)} IN EXCLUSIVE MODE"))
                if _count(target, Run) or _count(target, Token):
                    raise Conflict("the database already has runs or tokens; restore into a new one")
                _copy(source, target)
                if not database.sqlite:
                    _advance_sequences(target)
                _close_the_past(target)
                return _count(target, Run)
        finally:
            copy.close()


def _open(path: Path, *, create: bool = True) -> Database:
    return Database(URL.create("sqlite", database=str(path)), create=create, shared=False)


def _count(db: Session, table: type[Base]) -> int:
    return db.scalar(select(func.count()).select_from(table)) or 0


def _copy(source: Session, target: Session) -> None:
    for table in _TABLES:
        rows = source.execute(select(table), execution_options={"yield_per": _ROWS_AT_ONCE})
        for part in rows.mappings().partitions():
            target.execute(insert(table), [dict(row) for row in part])


def _advance_sequences(db: Session) -> None:
    for table in _TABLES:
        if (column := table.autoincrement_column) is not None:
            db.execute(select(func.setval(func.pg_get_serial_sequence(table.name, column.name), func.max(column))))


def _close_the_past(db: Session) -> None:
    """A command that was open at the backup must not reach a trainer now, nor old news a person."""
    for run in db.scalars(select(Run).where(Run.id.in_(select(Command.run_id).where(Command.state.in_(OPEN_COMMAND))))):
        fail_open_commands(db, run, "It was still open when the backup was made.")
    db.execute(update(Event).values(announced=True))

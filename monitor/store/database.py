"""Connections, transactions and migrations."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, create_engine, event, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session

from monitor.store.file_system import select_journal_pragmas
from trainer_agent.errors import SteadyrunError
from trainer_agent.home import make_home

# The wheel carries them beside this file; a checkout has them at its top.
_PACKAGED = Path(__file__).with_name("migrations")
MIGRATIONS = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "alembic"
_MIGRATION_LOCK = 8750


def default_url() -> str:
    return f"sqlite:///{make_home() / 'steadyrun.db'}"


class Database:
    """Migrates at once. Without `create`, the database must already be Steadyrun's.

    `shared=False` declares that no other process can open the file.
    """

    def __init__(self, url: str | URL | None = None, *, create: bool = True, shared: bool = True) -> None:
        parsed = _parse(url or default_url())
        self.sqlite = parsed.get_backend_name() == "sqlite"
        # Fit to show: the user, the password and the options are left out.
        self.place = str(parsed.database) if self.sqlite else _place(parsed)
        self._write_lock: AbstractContextManager[Any] = nullcontext()
        try:
            if self.sqlite:
                self._open_sqlite(parsed, create, shared)
            else:
                self._open_postgres(parsed)
            self._writer = self.engine.execution_options(writes=True)
            self._migrate(create)
        except ImportError:
            raise SteadyrunError("PostgreSQL needs its driver: install Steadyrun with its [postgres] extra") from None
        except OSError as error:
            raise SteadyrunError(f"cannot open the database {self.place}: {error.strerror}") from None
        except DBAPIError as error:
            self.close()
            reason = str(error.orig).strip().splitlines()[0]
            for secret in filter(None, (parsed.password, *parsed.normalized_query.get("password", ()))):
                reason = reason.replace(secret, "***")
            raise SteadyrunError(f"cannot open the database {self.place}: {reason}") from None

    def _open_sqlite(self, url: URL, create: bool, shared: bool) -> None:
        path = Path(self.place)
        journal_pragmas = select_journal_pragmas(path, shared=shared)
        if not create:
            path.stat()
        path.touch(mode=0o600)
        self.engine = self._reader = create_engine(url, max_overflow=-1, connect_args={"timeout": 60})
        event.listen(self.engine, "connect", partial(_configure_sqlite, journal_pragmas))
        event.listen(self.engine, "begin", _begin_sqlite)
        # SQLite has one writer, and waiting on a lock is fairer and quicker than its polling.
        self._write_lock = threading.Lock()

    def _open_postgres(self, url: URL) -> None:
        url = url.update_query_dict({"connect_timeout": "10", **url.query})
        self.engine = create_engine(url, pool_size=10, max_overflow=30, pool_pre_ping=True)
        event.listen(self.engine, "connect", _configure_postgres)
        # A read must not see a tail both before and after it is packed.
        self._reader = self.engine.execution_options(isolation_level="REPEATABLE READ")

    @contextmanager
    def read(self) -> Iterator[Session]:
        with Session(self._reader) as db:
            yield db

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Commits at the end. To change a run, lock its row first with `lock_run`."""
        with self._write_lock, Session(self._writer, expire_on_commit=False) as db, db.begin():
            yield db

    def close(self) -> None:
        self.engine.dispose()

    def _migrate(self, create: bool) -> None:
        """In one transaction, so that neither a kill nor a second collector can leave it half done."""
        config = Config()
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        with self._writer.begin() as connection:
            if not self.sqlite:
                connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _MIGRATION_LOCK})
            known = {each.revision for each in ScriptDirectory.from_config(config).walk_revisions()}
            current = MigrationContext.configure(connection).get_current_revision()
            if current is None and not create:
                raise SteadyrunError(f"{self.place} holds no Steadyrun data")
            if current is not None and current not in known:
                raise SteadyrunError(
                    f"the database {self.place} was written by a newer Steadyrun or by another program "
                    f"(its schema is {current}); upgrade Steadyrun, or choose another database"
                )
            config.attributes["connection"] = connection
            command.upgrade(config, "head")


def _parse(url: str | URL) -> URL:
    """No message repeats the URL: a mistyped one may have its password anywhere."""
    forms = "sqlite:////path/steadyrun.db or postgresql://user:password@host/name"
    try:
        parsed = make_url(url.strip() if isinstance(url, str) else url)
    except (ArgumentError, ValueError):
        raise SteadyrunError(f"the database URL should look like {forms}") from None
    if parsed.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        if "@" in f"{parsed.host}{parsed.database}":
            raise SteadyrunError("in a database URL, write a password's @ as %40 and its / as %2F")
        return parsed.set(drivername="postgresql+psycopg")
    if parsed.drivername != "sqlite" or parsed.host or parsed.username or parsed.database in (None, "", ":memory:"):
        raise SteadyrunError(f"the database URL should look like {forms}")
    return parsed.set(database=os.path.expanduser(str(parsed.database)))


def _place(url: URL) -> str:
    return URL.create("postgresql", host=url.host, port=url.port, database=url.database).render_as_string()


def _configure_postgres(connection: Any, _: Any) -> None:
    # A collector whose machine dies within a transaction would hold its run's lock until TCP noticed, hours later.
    connection.execute("SET idle_in_transaction_session_timeout = '2min'")
    connection.commit()


def _configure_sqlite(journal_pragmas: tuple[str, ...], connection: sqlite3.Connection, _: Any) -> None:
    # The driver's own transactions leave out reads and DDL, so `_begin_sqlite` starts them instead.
    connection.isolation_level = None
    for pragma in ("page_size=16384", *journal_pragmas, "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin_sqlite(connection: Connection) -> None:
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")

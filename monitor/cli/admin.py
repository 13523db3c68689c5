"""The commands for looking after a deployment."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from monitor.cli import remote
from monitor.cli.serve import DatabaseUrl, Notify
from trainer_agent.errors import SteadyrunError


def delete(
    run_id: Annotated[str, typer.Argument(help="An id from `steadyrun runs`. A name is not enough.")],
    lost: Annotated[bool, typer.Option("--lost", help="Even if it never ended and is only unheard.")] = False,
    url: remote.Url = None,
) -> None:
    """Delete a run from the collector, for good. Its checkpoint folders stay."""
    remote._client(url).request("DELETE", f"{remote.RUNS}/{quote(run_id, safe='')}?lost={lost}")
    print(f"Deleted {run_id}.")


def backup(file: Path, database_url: DatabaseUrl = None) -> None:
    """Copy the database to one file. The collector may keep running."""
    from monitor.store.backup import back_up
    from monitor.store.database import Database

    with _explained(file), closing(Database(database_url, create=False)) as database:
        print(f"Saved {back_up(database, file)} runs from {database.place} to {file}.")


def restore(file: Path, database_url: DatabaseUrl = None) -> None:
    """Load a backup into a new database, SQLite or PostgreSQL."""
    from monitor.store import backup
    from monitor.store.database import Database

    with _explained(file), closing(Database(database_url)) as database:
        print(f"Restored {backup.restore(database, file)} runs to {database.place}.")


def notify(notify: Notify = None) -> None:
    """Send a test message to each notification target."""
    from monitor.alerts.messages import Message
    from monitor.alerts.targets import parse_targets

    if not notify:
        raise SteadyrunError("there are no targets; set STEADYRUN_NOTIFY or give --notify")
    message = Message("Steadyrun: a test", "Notifications will arrive here.", "success")
    results = {target.name: target.send(message) for target in parse_targets(notify)}
    for name, sent in results.items():
        print(f"{name}: {'sent' if sent else 'failed; `apprise -vv -b test URL` shows why'}")
    if not all(results.values()):
        raise typer.Exit(1)


COMMANDS = (delete, backup, restore, notify)


@contextmanager
def _explained(file: Path) -> Iterator[None]:
    from sqlalchemy.exc import DBAPIError

    try:
        yield
    except OSError as error:
        raise SteadyrunError(f"{file}: {error.strerror}") from error
    except DBAPIError as error:
        raise SteadyrunError(f"nothing was copied: {error.orig}") from error

"""`steadyrun import`: a log into the collector."""

import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

from monitor.cli.analyze import MapOption, RunOption, fail, rules_from, say


def import_log(
    file: Annotated[Path, typer.Argument(help="A log, or a TensorBoard folder.", readable=False)],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep sending new steps until Ctrl-C.")] = False,
    name: Annotated[str | None, typer.Option(help="The run's name. Default: from the file's path.")] = None,
    mapping: MapOption = None,
    run: RunOption = None,
    url: Annotated[str | None, typer.Option(help="The collector. Default: STEADYRUN_URL, else this machine's.")] = None,
) -> None:
    """Send a log to the collector as a run. Importing it again sends only what is new."""
    from monitor.logs import upload
    from monitor.logs.analysis import run_name
    from monitor.logs.entries import LogError
    from trainer_agent.delivery.client import Client
    from trainer_agent.errors import CollectorError

    rules = rules_from(None, mapping)
    until = _set_on_signal() if follow else None
    try:
        name = name or run or run_name(file)
        done = upload.import_log(file, Client(url), rules, name, run=run, follow_until=until, tell=say)
    except LogError as error:
        raise fail(f"{file}: {error}") from None
    except (CollectorError, OSError, ValueError) as error:
        raise fail(str(error)) from None
    for note in done.log.reading.notes.values():
        say(f"{file}: {note}")
    attempts = done.log.attempts
    restarts = f" in {len(attempts)} attempts" if len(attempts) > 1 else ""
    typer.echo(f"Imported {sum(len(attempt.parts) for attempt in attempts):,} steps{restarts} as run {done.run_id}")


def _set_on_signal() -> threading.Event:
    """The first Ctrl-C or SIGTERM lets the import send what is left; a second one ends it at once."""
    event = threading.Event()

    def handle(number: int, _frame: object) -> None:
        event.set()
        signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    return event

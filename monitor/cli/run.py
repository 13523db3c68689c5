"""`steadyrun run`: any trainer under supervision."""

import shutil
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from monitor.cli.analyze import MapOption, fail, rules_from, say

# Everything from the command's first word on is the command's, with or without `--`.
SETTINGS = {"allow_interspersed_args": False}


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The trainer, as you would start it.")],
    checkpoints: Annotated[
        Path | None, typer.Option(help="Where the trainer saves. Default: the folder that the command names.")
    ] = None,
    log: Annotated[Path | None, typer.Option(help="Read this log file instead of the output.")] = None,
    name: Annotated[str | None, typer.Option(help="The run's name. Default: from the command.")] = None,
    run_id: Annotated[str | None, typer.Option(help="The run to continue, without a checkpoint folder.")] = None,
    on_critical: Annotated[
        Literal["alert", "pause", "recover"] | None,
        typer.Option(help="Default: recover once the trainer has saved a checkpoint, and alert before."),
    ] = None,
    max_rollbacks: Annotated[int, typer.Option(min=0, max=1000, help="Automatic rollbacks, before pausing.")] = 3,
    mapping: MapOption = None,
    url: Annotated[str | None, typer.Option(help="The collector. Default: STEADYRUN_URL, else this machine's.")] = None,
) -> None:
    """Run a trainer under supervision, and roll it back by relaunching it. Exits as the trainer does."""
    if sys.platform != "linux":
        raise fail("run needs Linux; elsewhere, follow the trainer's log with `steadyrun import --follow`")
    from monitor.supervisor import signals

    signals.hold()
    from monitor.logs.analysis import reading_for
    from monitor.supervisor.command import Command
    from monitor.supervisor.supervisor import Options, Supervisor
    from trainer_agent.delivery.client import Client
    from trainer_agent.link import check_identity

    if not shutil.which(command[0]):
        exists = "/" in command[0] and Path(command[0]).exists()
        say(f"{command[0]}: {'not executable' if exists else 'command not found'}")
        raise typer.Exit(126 if exists else 127)
    if log and log.is_dir():
        raise fail(f"{log} is a folder; --log takes the text file that the trainer writes")
    rules, trainer = rules_from(None, mapping), Command(tuple(command))
    folder = checkpoints or trainer.checkpoints
    if folder and folder.is_file():
        raise fail(f"{folder} is a file, not the trainer's checkpoint folder")
    options = Options(
        name=name or trainer.name,
        checkpoints=folder and folder.expanduser().absolute(),
        log=log,
        run_id=run_id,
        on_critical=on_critical,
        max_rollbacks=max_rollbacks,
        reading=lambda: reading_for(rules),
    )
    try:
        check_identity(options.name, run_id)
        status = Supervisor(trainer, Client(url), options).run()
    except (OSError, ValueError) as error:
        raise fail(str(error)) from None
    signals.exit_like(status)

"""The list of commands. Each imports what it needs when it runs, so that the others start quickly."""

from importlib.metadata import version
from typing import Annotated

import typer

from monitor.cli import admin, remote, run, tokens
from monitor.cli.analyze import analyze
from monitor.cli.demo import demo
from monitor.cli.import_log import import_log
from monitor.cli.read import read
from monitor.cli.serve import serve
from monitor.cli.train import train

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"steadyrun {version('steadyrun')}")
        raise typer.Exit


@app.callback()
def _top(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Watch LLM training runs, and roll them back to the last healthy checkpoint."""


for command in (serve, demo, train, analyze, read, *remote.COMMANDS, *admin.COMMANDS):
    app.command()(command)
app.command("import")(import_log)
app.command(context_settings=run.SETTINGS)(run.run)
app.add_typer(tokens.app, name="token")

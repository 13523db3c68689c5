"""`steadyrun token`: named tokens, managed on the collector's database."""

import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from monitor.cli.serve import DatabaseUrl
from trainer_agent.errors import SteadyrunError
from trainer_agent.files import write_atomically

if TYPE_CHECKING:
    from monitor.tokens import Tokens

app = typer.Typer(no_args_is_help=True, help="Make, list and revoke tokens.")


class Role(StrEnum):
    trainer = "trainer"
    viewer = "viewer"
    operator = "operator"


@app.command()
def create(
    name: str,
    role: Annotated[Role, typer.Option(help="A trainer only sends, a viewer only reads, an operator does everything.")],
    file: Annotated[
        Path | None, typer.Option(help="Keep it in this private file. Unless the file has it already, it is replaced.")
    ] = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Print a new token. It is stored hashed and cannot be shown again."""
    from monitor.tokens import Principal

    tokens = _tokens(database_url)
    if file is None:
        print(tokens.create(name, role.value))
        return
    try:
        held = file.read_text(errors="replace").strip() if file.exists() else ""
        if held and not re.fullmatch(r"[\w-]{43}", held):
            raise SteadyrunError(f"{file} holds something other than a token, and is left as it is")
        if tokens.identify(held) != Principal(name, role.value):
            # First, so that a file that cannot be written ends no token.
            file.touch(mode=0o600)
            write_atomically(file, tokens.create(name, role.value, replace=True).encode(), mode=0o600)
    except OSError as error:
        raise SteadyrunError(f"{file}: {error.strerror}") from error


@app.command("list")
def list_tokens(database_url: DatabaseUrl = None) -> None:
    """Print the tokens' names and roles."""
    for principal in _tokens(database_url).all():
        print(principal.name, principal.role, sep="\t")


@app.command()
def revoke(name: str, database_url: DatabaseUrl = None) -> None:
    """End a token, at once."""
    _tokens(database_url).revoke(name)


def _tokens(database_url: str | None) -> "Tokens":
    from monitor.store.database import Database
    from monitor.tokens import Tokens

    return Tokens(Database(database_url))

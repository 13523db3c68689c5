"""`steadyrun read`: any supported log as JSON Lines."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from monitor.cli.analyze import MapOption, RunOption, fail, rules_from, say


def read(
    file: Annotated[Path, typer.Argument(help="A log, a TensorBoard folder, or - for stdin.", readable=False)],
    attempt: Annotated[
        int | None, typer.Option(help="After restarts, which attempt to print. Default: the last.")
    ] = None,
    mapping: MapOption = None,
    run: RunOption = None,
) -> None:
    """Print a log as JSON Lines: one object a step, with the original keys."""
    from pydantic_core import to_json

    from monitor.logs.analysis import reading_for
    from monitor.logs.entries import LogError
    from monitor.logs.log import Log

    try:
        log = Log(reading_for(rules_from(None, mapping), run)).read(file)
    except LogError as error:
        raise fail(f"{file}: {error}") from None
    count = len(log.attempts)
    if attempt is not None and not 1 <= attempt <= count:
        raise fail(f"{file}: --attempt must be from 1 to {count}")
    for note in log.reading.notes.values():
        say(f"{file}: {note}")
    if count > 1 and attempt is None:
        say(f"{file}: The run was restarted. This is attempt {count} with the steps it inherited; see --attempt.")

    for ancestor, upto in log.attempts[(attempt or count) - 1].lineage():
        for step in sorted(step for step in ancestor.parts if step <= upto):
            row: dict[str, float] = {"step": step}
            for part in ancestor.parts[step]:
                row.update(zip(part.keys, part.numbers, strict=True))
            row["step"] = step
            sys.stdout.buffer.write(to_json(row, inf_nan_mode="strings") + b"\n")
    sys.stdout.flush()

"""`steadyrun analyze`: the live rules over existing logs."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from monitor.rules import RuleSet

MapOption = Annotated[
    list[str] | None,
    typer.Option(
        "--map", metavar="KEY=SIGNAL", help="Take a logged key as a signal, such as gn=grad_norm. Repeatable."
    ),
]
RunOption = Annotated[str | None, typer.Option("--run", help="Which run of a W&B export that has several.")]


def analyze(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Logs, TensorBoard folders, or - for stdin.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each file.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write the report as one self-contained page.")] = None,
    rules: Annotated[Path | None, typer.Option(help="A rules file to try.")] = None,
    mapping: MapOption = None,
    run: RunOption = None,
) -> None:
    """Run the live rules over existing logs. Exits with 1 if an incident is critical, and 2 on bad input."""
    from monitor.logs import analysis
    from monitor.logs.entries import LogError

    rule_set = rules_from(rules, mapping)
    if html and html.exists() and not _is_page(html):
        raise fail(f"{html} exists and is not an HTML page; --html takes the path of the page to write")
    status, sections = 0, []
    for file in files:
        try:
            report = analysis.analyze(file, rule_set, run)
        except LogError as error:
            status = fail(f"{file}: {error}").exit_code
            continue
        status = max(status, report.critical)
        if as_json:
            typer.echo(json.dumps(report.as_json()))
            for note in report.log.reading.notes.values():
                say(f"{file}: {note}")
        else:
            from monitor.logs import terminal

            terminal.show(report)
        if html:
            from monitor.logs import page

            sections.append(page.section(report))
    if html and sections:
        try:
            html.write_text(page.document(sections), encoding="utf-8", errors="replace")
        except OSError as error:
            raise fail(f"{html}: cannot be written: {error.strerror}") from None
        say(f"Wrote {html}")
    raise typer.Exit(int(status))


def _is_page(path: Path) -> bool:
    """Guards the log in `analyze --html a.log b.log`."""
    return path.suffix.lower() in (".html", ".htm") or not path.is_file() or not path.stat().st_size


def rules_from(path: Path | None, mapping: list[str] | None) -> "RuleSet":
    from monitor.rules import RulesError, RuleSet, load_rules, signal_for
    from trainer_agent.protocol import Signal

    keys = {}
    for pair in mapping or []:
        key, _, name = (part.strip() for part in pair.rpartition("="))
        if not key or not (signal := signal_for(name)):
            raise fail(f"--map takes KEY=SIGNAL, not {pair!r}. The signals are {', '.join(Signal)}")
        keys[key] = signal.value
    try:
        return (load_rules(path) if path else RuleSet()).with_keys(keys)
    except RulesError as error:
        raise fail(str(error)) from None


def say(message: str) -> None:
    from monitor.logs.entries import printable

    typer.echo("\n".join(map(printable, message.split("\n"))), err=True)


def fail(message: str) -> typer.Exit:
    say(f"steadyrun: {message}")
    return typer.Exit(2)

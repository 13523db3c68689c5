"""The report for a terminal."""

import numpy as np
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from monitor.logs import series as shared
from monitor.logs.analysis import Report
from monitor.logs.entries import printable
from monitor.logs.series import Series, short
from monitor.rules import runbook_path

_BLOCKS = "▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = "_.-~=+*#"
_COLOURS = {"critical": "red", "warning": "yellow", "clear": "green"}
_MOST_INCIDENTS = 10


def show(report: Report) -> None:
    console = Console(highlight=False)
    console.width = min(console.width, 140)

    def text(words: str, style: str = "") -> Text:
        return Text(printable(words).encode(console.encoding, "replace").decode(console.encoding), style)

    def line(words: str, style: str = "", indent: int = 0) -> None:
        if words:
            console.print(Padding(text(words, style), (0, 0, 0, indent), expand=False))

    console.print(text(report.file, "bold"), soft_wrap=True)
    for note in [shared.extent(report), *shared.notes(report)]:
        line(note, "dim")
    level, sentence = shared.verdict(report)
    line(sentence, f"bold {_COLOURS[level]}")
    console.print()

    drawn = shared.series_of(report, report.log.attempts[-1].lineage())
    table = Table(box=None, pad_edge=False, header_style="dim")
    first, last = min((s.steps[0] for s in drawn), default=0), max((s.steps[-1] for s in drawn), default=0)
    label = min(max((len(s.key) for s in drawn), default=0), console.width // 3)
    width = max(8, min(console.width - label - 34, max((len(s.steps) for s in drawn), default=0)))
    table.add_column("key", max_width=label, overflow="fold")
    table.add_column(f"{first:.0f}".ljust(width - len(f"{last:.0f}") - 1) + f" {last:.0f}", no_wrap=True)
    for name in ("min", "max", "last"):
        table.add_column(name, justify="right", no_wrap=True)
    for series in drawn:
        spark = Text(sparkline(series, first, last, width, _ASCII_BLOCKS if console.options.ascii_only else _BLOCKS))
        for severity, start, end in shared.spans(report, series.key, last):
            cells = (int((step - first) / max(last - first, 1) * width) for step in (max(start, first), end))
            spark.stylize(_COLOURS[severity], min(next(cells), width - 1), next(cells) + 1)
        extremes = (series.finite.min(), series.finite.max()) if len(series.finite) else (np.nan, np.nan)
        name = series.key if len(series.key) <= label else series.signal or series.key
        table.add_row(text(name), spark, *map(short, (*extremes, series.values[-1])))
    console.print(table)

    incidents = shared.worst_first(report)
    for attempt, incident in incidents[:_MOST_INCIDENTS]:
        console.print()
        line(f"{incident.severity.upper()}  {incident.title}", f"bold {_COLOURS[incident.severity]}")
        line(f"{shared.timing(report, attempt, incident)} Rule: {incident.rule}.", "dim", 2)
        line(incident.explanation, indent=2)
        if incident is incidents[0][1] or incident.severity == "critical":
            line(shared.remedy(incident), indent=2)
            line(f"More: {runbook_path(incident.cause)}", "dim", 2)
    console.print()
    if len(incidents) > _MOST_INCIDENTS:
        line(f"{len(incidents) - _MOST_INCIDENTS} more are in --json and --html.")

    pairs = (key if key == signal else f"{key} as {signal}" for key, signal in report.recognised.items())
    line(f"Recognised {len(report.recognised)} of {len(report.log.keys)} keys: {', '.join(pairs)}.", "dim")
    if report.lacking:
        lacking = ", ".join(f"{rule} ({signals[0]})" for rule, signals in report.lacking.items())
        line(f"Rules without input, and what each needs: {lacking}. Supply one with --map KEY=SIGNAL.", "dim")
    console.print()


def sparkline(series: Series, first: float, last: float, width: int, blocks: str = _BLOCKS) -> str:
    """Each cell shows its value furthest from the usual, so that no spike is averaged away; `!` is non-finite."""
    usual = np.median(series.heights(series.finite)) if len(series.finite) else 0
    cells = [" "] * width
    for cell, _, values in series.buckets(first, last, width):
        heights = series.heights(values)
        if np.isfinite(values).all():
            cells[cell] = blocks[round(heights[np.abs(heights - usual).argmax()] * (len(blocks) - 1))]
        else:
            cells[cell] = "!"
    return "".join(cells)

"""Runs or attempts overlaid, and how their configs differ."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import dash_mantine_components as dmc
from dash import html

from dashboard.charts import catalogue
from dashboard.charts.board import POINTS
from dashboard.charts.cards import chart_card, grid, range_tools
from dashboard.charts.frame import PALETTE, Frame, step_range
from dashboard.charts.lines import Line, line_figure
from dashboard.page import Address, Figures, Page, Visit
from dashboard.parts import empty, label, muted, offset, pager, search_box, table
from dashboard.story import flatten
from monitor import views
from monitor.errors import NotFound
from monitor.rules import signal_for

PER_PAGE = 9
RUNS_OFFERED = 200
DIFFERENCES_SHOWN = 300


@dataclass(frozen=True)
class Entry:
    value: str
    label: str
    run: views.RunDetail
    attempt: views.AttemptView
    color: str
    # Its series by the name that they share across runs: the signal's, where there is one.
    names: dict[str, str]


def chosen(address: Address) -> list[tuple[str, int | None]]:
    """`runs=a,b@2` is run a as it stands, and attempt 2 of run b."""
    parts = [each.partition("@") for each in dict.fromkeys(address.text("runs").split(",")) if each.isprintable()]
    found = [(run_id, int(number[:9]) if number.isdecimal() else None) for run_id, _, number in parts if run_id]
    return found[: len(PALETTE)]


def page(visit: Visit) -> Page:
    address, entries = visit.address, _entries(visit)
    heading = [html.H1("Compare"), html.Div("Runs or attempts on one step axis", className="byline")]
    slots = {"heading": heading, "verdict": _picker(visit, entries)}
    if not entries:
        hint = muted("Choose runs above. The attempts of a chosen run are then offered too.")
        return Page("Compare", slots | {"body": empty("Nothing to compare yet", hint)})
    charts = _charts(entries, address.text("q").lower())
    shown = {chart.key: chart for chart in charts[offset(address, PER_PAGE) :][:PER_PAGE]}
    frame = Frame(*step_range(address, (0, max(each.attempt.step for each in entries))), address.text("scale"))

    def draw(keys: Collection[str]) -> Figures:
        lines: dict[str, list[Line]] = {key: [] for key in shown if key in keys}
        for entry in entries:
            names = {key: entry.names[shown[key].name] for key in lines if shown[key].name in entry.names}
            span = (frame.first, frame.last, entry.attempt.number)
            found = visit.queries.series(entry.run.id, list(names.values()), POINTS, *span)
            for key, name in names.items():
                lines[key].append(Line(entry.label, found[name], entry.color))
        for key, drawn in lines.items():
            yield key, line_figure(frame, drawn) | {"legend": [], "latest": ""}

    slots |= {
        "tabs": html.Div([_name(address, each) for each in entries], className="entries"),
        "search": search_box(address, "Filter the series"),
        "tools": range_tools(address),
        "charts": grid("", [chart_card(key, chart.title, chart.name) for key, chart in shown.items()]),
        "rest": [pager(address, PER_PAGE, len(shown), len(charts)), _differences(address, entries)],
    }
    return Page("Compare", slots, draw, list(shown))


def _entries(visit: Visit) -> list[Entry]:
    entries: list[Entry] = []
    for run_id, number in chosen(visit.address):
        with suppress(NotFound):
            run = visit.queries.outline(run_id)
            attempt = visit.queries.attempt(run_id, number)
            names = {name: name for name in run.series if not signal_for(name)}
            names |= {signal.value: name for signal, name in catalogue.logged_names(run.series).items()}
            value, text = (run_id, run.name) if number is None else (f"{run_id}@{number}", _attempt_label(run, number))
            if any(each.label == text for each in entries):
                text += f" ({run_id[:8]})"
            entries.append(Entry(value, text, run, attempt, PALETTE[len(entries)], names))
    return entries


def _attempt_label(run: views.RunDetail, number: int) -> str:
    return f"{run.name}, attempt {number}"


def _picker(visit: Visit, entries: Sequence[Entry]) -> dmc.MultiSelect:
    options = {each.value: each.label for each in entries}
    for run in {each.run.id: each.run for each in entries}.values():
        earlier = (each.number for each in run.attempts if each.number != run.attempt)
        options |= {f"{run.id}@{number}": _attempt_label(run, number) for number in earlier}
    for other in sorted(visit.queries.run_names(limit=RUNS_OFFERED), key=lambda each: -each.created_at):
        options.setdefault(other.id, f"{other.name} ({other.id[:8]})" if other.name != other.id else other.name)
    return dmc.MultiSelect(
        id={"parameter": "runs"},
        value=[each.value for each in entries],
        data=[{"value": value, "label": text} for value, text in options.items()],
        placeholder="Add a run or an attempt",
        searchable=True,
        hidePickedOptions=True,
        maxValues=len(PALETTE),
        **label("Runs to compare"),
    )


def _charts(entries: Sequence[Entry], wanted: str) -> list[catalogue.Chart]:
    """Those that most entries have come first, and among them the run page's order."""
    order: list[str] = []
    for charts in catalogue.overview(entries[0].run).values():
        order += [signal_for(chart.name) or chart.name for chart in charts]

    def rank(name: str) -> tuple[int, int, str]:
        return -sum(name in each.names for each in entries), order.index(name) if name in order else len(order), name

    charts = list(map(catalogue.line_chart, sorted({name for each in entries for name in each.names}, key=rank)))
    return [each for each in charts if wanted in f"{each.name} {each.title}".lower()]


def _name(address: Address, entry: Entry) -> html.A:
    number = entry.attempt.number if "@" in entry.value else None
    href = address.to(f"runs/{entry.run.id}", attempt=number)
    return html.A([html.I(style={"background": entry.color}), entry.label], href=href, className="entry")


def _differences(address: Address, entries: Sequence[Entry]) -> Any:
    if len(entries) < 2:
        return None
    configs = [flatten(each.attempt.config) | flatten({"environment": each.attempt.environment}) for each in entries]
    keys = sorted({key for config in configs for key in config})
    differing = [key for key in keys if len({config.get(key) for config in configs}) > 1]
    title = html.H2(f"Config: {len(differing):,} of {len(keys):,} settings differ", className="section-title")
    rows = [[key, *(config.get(key, muted("not set")) for config in configs)] for key in differing[:DIFFERENCES_SHOWN]]
    header: list[Any] = ["Setting", *(_name(address, each) for each in entries)]
    return html.Section([title, table(header, rows, "settings") if rows else None])

"""One run: the verdict, then a tab."""

from typing import Any

from dash import html

from dashboard import steering, verdict
from dashboard.charts import catalogue
from dashboard.charts.board import Board
from dashboard.page import Page, Visit
from dashboard.pages import records
from dashboard.parts import ago, choices, empty, link_button, offset, pager, search_box, state_badge
from dashboard.story import Story

SERIES_PER_PAGE = 24
ATTEMPTS_OFFERED = 3
RECORDS = {
    "incidents": records.incidents,
    "checkpoints": records.checkpoints,
    "audit": records.audit,
    "config": records.config,
}


def page(visit: Visit, run_id: str) -> Page:
    address, story = visit.address, Story.read(visit.queries, run_id)
    run, told = story.run, verdict.of_run(story)
    tab = address.text("tab") if address.text("tab") in ("series", *RECORDS) else ""
    details = told.incident and verdict.incident_link(address, run_id, told.incident, "Open the incident")
    compared = ",".join([run_id, *(f"{run_id}@{each.number}" for each in run.attempts[:-1][-2:])])
    links = [
        link_button("Compare", address.to("compare", runs=compared), "compare"),
        link_button(
            "CSV", address.to(f"runs/{run_id}/series.csv", attempt=address.number("attempt")), "download", download=True
        ),
    ]
    slots = {
        "heading": _heading(story),
        "buttons": [*links, *steering.buttons(visit, story)],
        "verdict": verdict.show(told, details),
        "progress": steering.progress(visit, story),
        "tabs": _tabs(visit, story, tab),
    }
    title = f"{'● ' if told.tone == 'critical' else ''}{run.name}"
    if tab in RECORDS:
        return Page(title, slots | RECORDS[tab](visit, story))
    if not run.series and not run.histograms:
        return Page(title, slots | {"body": empty("Nothing has been logged yet")})
    if tab == "series":
        charts = _matching(visit, story)
        shown = charts[offset(address, SERIES_PER_PAGE) :][:SERIES_PER_PAGE]
        sections = {"": shown}
        slots["search"] = search_box(address, "Filter by name")
        slots["rest"] = pager(address, SERIES_PER_PAGE, len(shown), len(charts)) if charts else empty("No series match")
    else:
        sections = catalogue.overview(run, catalogue.evidence_charts(run, story.focus)[:2] if story.focus else ())
    board = Board(visit, story, sections, address.number("attempt"))
    eventful = bool(story.checkpoints or story.incidents or len(run.attempts) > 1)
    slots |= {"tools": [*_attempts(visit, story), *board.tools()], "charts": board.cards(timeline=eventful and not tab)}
    return Page(title, slots, board.draw, board.keys)


def _heading(story: Story) -> list[Any]:
    run = story.run
    about: list[Any] = [f"Step {max(0, run.step):,}" + (f" of {run.total_steps:,}" if run.total_steps else "")]
    if len(run.attempts) > 1:
        about.append(f" · attempt {run.attempt}")
    if run.automatic_rollbacks:
        about.append(f" · {run.automatic_rollbacks} of {run.max_rollbacks} automatic rollbacks used")
    if run.stepped_at:
        about += [" · last step ", ago(run.stepped_at)]
    if run.state == "failed" and story.open_incidents:
        about.append(f" · {run.state_detail[:200]}")
    return [html.Div([html.H1(run.name), state_badge(run)], className="title"), html.Div(about, className="byline")]


def _tabs(visit: Visit, story: Story, tab: str) -> html.Nav:
    names = {
        "": "Overview",
        "series": "All series",
        "incidents": f"Incidents ({len(story.incidents)})" if story.incidents else "Incidents",
        "checkpoints": "Checkpoints",
        "audit": "Audit trail",
        "config": "Config",
    }
    links = {text: visit.address.changed(tab=name, q=None, page=None) for name, text in names.items()}
    return choices(links, names[tab], "tabs")


def _attempts(visit: Visit, story: Story) -> list[Any]:
    """Heat maps cannot overlay branches, so each attempt can be viewed alone."""
    address, run = visit.address, story.run
    earlier = [each.number for each in run.attempts if each.number != run.attempt][-ATTEMPTS_OFFERED:]
    if not earlier:
        return []
    links = {f"Attempt {number}": address.changed(attempt=number) for number in earlier}
    current = "Current" if address.number("attempt") is None else f"Attempt {address.number('attempt')}"
    return [choices(links | {"Current": address.changed(attempt=None)}, current)]


def _matching(visit: Visit, story: Story) -> list[catalogue.Chart]:
    words = visit.address.text("q").lower().split()
    charts = [*map(catalogue.line_chart, story.run.series), *map(catalogue.histogram_chart, story.run.histograms)]
    return [each for each in charts if all(word in f"{each.name} {each.title}".lower() for word in words)]

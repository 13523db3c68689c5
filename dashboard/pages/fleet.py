"""All runs, the most urgent first."""

import math
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from dash import html

from dashboard.charts.catalogue import MISMATCHES
from dashboard.charts.frame import PALETTE, RED
from dashboard.page import Address, Page, Visit
from dashboard.parts import ago, badge, empty, muted, offset, pager, search_box, state_badge
from dashboard.words import count, number
from monitor import views
from monitor.queries import URGENT_SECONDS
from trainer_agent.protocol import Signal

PER_PAGE = 20
SPARKLINES: dict[str, Sequence[Signal]] = {
    "Reward or loss": (Signal.REWARD, Signal.LOSS),
    "Gradient norm": (Signal.GRAD_NORM,),
    "Mismatch": MISMATCHES,
}
CONNECT = """from trainer_agent import Agent

with Agent("my-run", model=model, config=config) as agent:
    agent.checkpoints("ckpt/", every=10, state={"model": model, "optimizer": optimizer})
    for step in agent.steps(1000):
        ...
        agent.optimizer_step(optimizer, max_norm=1.0)
        agent.log({"reward": reward})"""


def revision(visit: Visit) -> object:
    return [(each.id, each.revision, each.state) for each in visit.queries.run_names(*_wanted(visit.address))]


def _wanted(address: Address) -> tuple[str, int, int]:
    return address.text("q").strip(), PER_PAGE, offset(address, PER_PAGE)


def page(visit: Visit) -> Page:
    address, found = visit.address, visit.queries.runs(*_wanted(visit.address))
    if not found.total and not address.text("q"):
        return Page("Runs", {"body": _welcome()})
    urgent = sum(_tone(run) in ("critical", "warning") for run in found.runs)
    summary = count(found.total, "run") + (f" matching “{address.text('q')}”" if address.text("q") else "")
    if urgent:
        more = " or more" if urgent == len(found.runs) < found.total else ""
        summary += f" · {urgent}{more} {'needs' if urgent == 1 else 'need'} attention"
    header = html.Div([html.Span(name) for name in ("Run", "State", "Step", *SPARKLINES)], className="run-row header")
    rows = html.Div([header, *(_row(address, run) for run in found.runs)], className="card runs")
    slots = {
        "heading": [html.H1("Runs"), html.Div(summary, className="byline")],
        "search": search_box(address, "Search by name or id"),
        "body": rows if found.runs else empty("No run matches", html.A("See all runs", href=address.to())),
        "rest": pager(address, PER_PAGE, len(found.runs), found.total),
    }
    return Page(f"({urgent}) Runs" if urgent else "Runs", slots)


def _tone(run: views.RunSummary) -> str:
    if run.state in ("finished", "stopped") or run.seen_at < time.time() - URGENT_SECONDS:
        return "quiet"
    if run.severity == "critical" or run.state in ("lost", "failed"):
        return "critical"
    return "warning" if run.severity or run.state == "paused" else "good"


def _row(address: Address, run: views.RunSummary) -> html.A:
    news = run.headline or ("The trainer has gone silent" if run.state == "lost" else run.state_detail)
    severity = badge(run.severity.capitalize()) if run.severity else None
    step = f"{max(0, run.step):,}" + (f" / {run.total_steps:,}" if run.total_steps else "")
    cells = [
        html.Div([html.B(run.name), html.Span(news or run.id, className="news", title=news)], className="run-name"),
        html.Div([state_badge(run), severity], className="run-state"),
        html.Div([step, muted(ago(run.stepped_at or run.seen_at))], className="run-step"),
        *(_trend(run, signals) for signals in SPARKLINES.values()),
    ]
    return html.A(cells, href=address.to(f"runs/{run.id}"), className=f"run-row {_tone(run)}")


def _trend(run: views.RunSummary, signals: Sequence[Signal]) -> html.Div:
    signal = next((each for each in signals if run.recent.get(each)), None)
    if signal is None:
        return html.Div(className="trend")
    values = [value for _, value in run.recent[signal]]
    name = "mismatch" if signal in MISMATCHES else signal.replace("_", " ")
    latest = html.Span([number(values[-1]), muted(name)])
    return html.Div([html.Img(src=sparkline(values), alt=""), latest], className="trend")


def sparkline(values: Sequence[float]) -> str:
    """An image, with a red tick for each non-finite value."""
    finite = [value / 2 for value in values if math.isfinite(value)] or [0]
    low, span = min(finite), max(finite) - min(finite)
    points, ticks = [], []
    for index, value in enumerate(values):
        x = 2 + 96 * index / max(1, len(values) - 1)
        if math.isfinite(value):
            points.append(f"{x:.1f},{27 - 24 * ((value / 2 - low) / span if span else 0.5):.1f}")
        else:
            ticks.append(f"M{x:.1f} 2V28")
    line = f"<polyline points='{' '.join(points[:1] + points)}' stroke='{PALETTE[0]}'/>"
    style = "fill='none' stroke-width='1.4' stroke-linejoin='round' stroke-linecap='round'"
    marks = f"<path d='{''.join(ticks)}' stroke='{RED}'/>" if ticks else ""
    svg = f"<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 100 30' {style}>{line}{marks}</svg>"
    return f"data:image/svg+xml,{quote(svg, safe=' ,/=:')}"


def _welcome() -> html.Div:
    def way(title: str, text: Any, code: Any) -> html.Div:
        return html.Div([html.H3(title), html.P(text), html.Pre(code)], className="way")

    address = html.Span(className="collector-url")
    remote = ["export STEADYRUN_URL=", address, "\nexport STEADYRUN_TOKEN=...  # a trainer's token"]
    return empty(
        "No runs yet",
        html.P("A run appears here as soon as it starts.", className="muted"),
        way("Connect your trainer", "Under this account on this machine, the agent finds the token itself.", CONNECT),
        way("From another machine", "Tell the agent where the collector is.", remote),
        way("Or start with a log", "It goes through the same rules as a live run.", "steadyrun import train.log"),
    )

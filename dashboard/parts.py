"""Small pieces that several pages use. Users' text goes in as children, never as markup."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import dash_mantine_components as dmc
from dash import html

from dashboard.page import Address
from monitor import views

TONES = {
    "running": "good",
    "paused": "warning",
    "lost": "critical",
    "failed": "critical",
    "healthy": "good",
    "probation": "warning",
    "tainted": "critical",
    "warning": "warning",
    "critical": "critical",
}
LOOKS: dict[str, dict[str, Any]] = {
    "plain": {"variant": "default"},
    "danger": {"variant": "filled", "color": "red.8"},
    "small": {"variant": "default", "size": "compact-xs"},
}


def label(text: str) -> dict[str, Any]:
    return {"aria-label": text}


def icon(name: str) -> html.Span:
    return html.Span(className=f"icon icon-{name}")


def badge(text: str, tone: str = "") -> html.Span:
    return html.Span(text, className=f"badge {tone or TONES.get(text.lower(), 'quiet')}")


def health_badge(health: str) -> html.Span:
    return badge(health.capitalize())


def state_badge(run: views.RunSummary) -> html.Span:
    return badge(run.state.capitalize())


def button(text: str, do: str, run_id: str, *, look: str = "plain", symbol: str = "", **fields: Any) -> Any:
    """A click hands `do` and `fields` to `callbacks.answer`."""
    action: dict[str, Any] = {"data-action": json.dumps({"do": do, "run": run_id, **fields})}
    if look == "item":
        return dmc.MenuItem(text, **action)
    return dmc.Button(text, leftSection=icon(symbol) if symbol else None, **LOOKS[look], **action)


def link_button(text: str, href: str, symbol: str, *, download: bool = False) -> html.A:
    return html.A([icon(symbol), text], href=href, className="link-button", download="" if download else None)


def ago(time: float) -> html.Time:
    """The browser fills it in and keeps it current."""
    return html.Time(**_data(ago=time))


def clock(time: float) -> html.Time:
    """In the reader's own time zone."""
    return html.Time(**_data(clock=time))


def prose(text: str) -> list[Any]:
    """Plain text, with what is between backticks set as code, and no line break inside a number such as 1e-07."""
    parts: list[Any] = re.split(r"(`[^`]+`|\b\d[\d.]{0,20}e-\d+)", text)
    parts[1::2] = [
        html.Code(each[1:-1]) if each[0] == "`" else html.Span(each, className="whole") for each in parts[1::2]
    ]
    return parts


def muted(*children: Any) -> html.Span:
    return html.Span(list(children), className="muted")


def card(title: str, *children: Any) -> html.Section:
    return html.Section([html.H2(title), *children], className="card padded")


def empty(title: str, *children: Any) -> html.Div:
    return html.Div([html.H2(title), *children], className="card empty")


def facts(items: Mapping[str, Any]) -> html.Dl:
    return html.Dl([part for name, value in items.items() for part in (html.Dt(name), html.Dd(value))])


def table(header: Sequence[str], rows: Sequence[Sequence[Any]], kind: str = "") -> html.Div:
    head = html.Thead(html.Tr([html.Th(name) for name in header]))
    # A phone shows records without the header, so each cell names its column.
    names = [_data(column=name) if kind == "records" else {} for name in header]
    cells = ([html.Td(cell, **name) for cell, name in zip(row, names, strict=True)] for row in rows)
    body = html.Tbody([html.Tr(row) for row in cells])
    return html.Div(html.Table([head, body]), className=f"card table {kind}")


def choices(options: Mapping[str, str], current: str, kind: str = "segments") -> html.Nav:
    """Links by their text, one of them marked."""
    links = [html.A(text, href=href, className="current" if text == current else "") for text, href in options.items()]
    return html.Nav(links, className=kind)


def search_box(address: Address, hint: str) -> dmc.TextInput:
    return dmc.TextInput(
        id={"parameter": "q"},
        value=address.text("q"),
        placeholder=hint,
        leftSection=icon("search"),
        debounce=200,
        className="search",
        **label(hint),
    )


def offset(address: Address, per_page: int) -> int:
    return (max(1, address.number("page") or 1) - 1) * per_page


def pager(address: Address, per_page: int, shown: int, total: int | None = None, more: bool = False) -> Any:
    """Without a `total`, `more` says whether another page follows."""
    first = offset(address, per_page)
    page, more = first // per_page + 1, more if total is None else first + shown < total
    if page == 1 and not more:
        return None
    place = f"{first + 1:,} to {first + shown:,}{'' if total is None else f' of {total:,}'}" if shown else "No more"
    before = html.A("Previous", href=address.changed(page=page - 1), className="link-button") if page > 1 else None
    after = html.A("Next", href=address.changed(page=page + 1), className="link-button") if more else None
    return html.Nav([muted(place), before, after], className="pager")


def _data(**values: object) -> dict[str, Any]:
    return {f"data-{name}": str(value) for name, value in values.items()}

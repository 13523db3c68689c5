"""The places that charts are drawn into, and the controls of their axes."""

from typing import Any

from dash import html

from dashboard.page import Address
from dashboard.parts import choices, icon, label

SCALES = {"Auto": None, "Linear": "linear", "Log": "log"}
RECENT = {"Last 100": 100, "Last 1,000": 1000}


def plot(key: str, height: int | None = None) -> html.Div:
    """The browser draws the figure of this key here, once it scrolls into view."""
    named: dict[str, Any] = {"data-chart": key}
    return html.Div(className="plot", style={"height": height} if height else None, **named)


def chart_card(key: str, title: str, name: str, csv: str = "") -> html.Div:
    """The browser also fills in the latest value and the legend."""
    head = [
        html.H3(title, title=title),
        html.Span(
            "" if name.lower().replace("_", " ") == title.lower().replace("_", " ") else name,
            className="series-name",
            title=name,
        ),
    ]
    if csv:
        head.append(html.A(icon("download"), href=csv, download="", title="Download as CSV", **label(f"CSV of {name}")))
    head.append(html.Span(className="latest"))
    parts = [html.Div(head, className="chart-head"), plot(key), html.Div(className="legend")]
    return html.Div(parts, className="card chart")


def grid(title: str, cards: list[html.Div], *, alone: bool = False) -> html.Section:
    """A few charts that have the page to themselves are drawn larger."""
    heading = html.H2(title, className="section-title") if title else None
    return html.Section(
        [heading, html.Div(cards, className="grid few" if alone and len(cards) in (1, 2, 4) else "grid")]
    )


def range_tools(address: Address) -> list[Any]:
    unzoomed = {"from": None, "to": None, "last": None}
    ranges = {"Reset zoom" if {"from", "to"} & set(address.params) else "Fit": address.changed(**unzoomed)}
    ranges |= {text: address.changed(**unzoomed | {"last": steps}) for text, steps in RECENT.items()}
    current = next((text for text, steps in RECENT.items() if steps == address.number("last")), "Fit")
    scale = next((text for text, value in SCALES.items() if value == address.text("scale")), "Auto")
    return [choices(ranges, current), choices({text: address.changed(scale=s) for text, s in SCALES.items()}, scale)]

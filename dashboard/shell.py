"""What every page shares: the top bar, the slots that pages fill, and the dialogs."""

from typing import Any

import dash_mantine_components as dmc
from dash import dcc, html

from dashboard.dialogs import rollback_dialog, stop_dialog
from dashboard.page import SLOTS
from dashboard.parts import icon, label

FONT = "Inter, -apple-system, BlinkMacSystemFont, 'Segoe UI', Roboto, Helvetica, Arial, sans-serif"
THEME: Any = {"fontFamily": FONT, "headings": {"fontFamily": FONT}, "primaryColor": "indigo", "defaultRadius": "md"}
INDEX = """<!DOCTYPE html>
<html lang="en" data-home="{home}">
<head>
{%metas%}<title>{%title%}</title><link rel="icon" href="{home}assets/logo.svg">
<script id="plotly" src="{home}{plotly}" async fetchpriority="high"></script>{%css%}
</head>
<body>{%app_entry%}<footer>{%config%}{%scripts%}{%renderer%}</footer></body>
</html>"""


def shell(home: str) -> dmc.MantineProvider:
    slots = {name: html.Div(id=name) for name in SLOTS}
    bar = [
        html.A([html.Img(src=f"{home}assets/logo.svg", alt=""), html.Span("Steadyrun")], href=home, className="brand"),
        html.Nav([html.A("Runs", href=home), html.A("Compare", href=f"{home}compare")]),
        html.Span(id="connection"),
        html.Span(id="user"),
        dmc.ColorSchemeToggle(
            lightIcon=icon("sun"), darkIcon=icon("moon"), color="gray", **label("Switch between light and dark")
        ),
    ]
    page = [
        html.Div([slots["heading"], slots["buttons"]], className="page-head"),
        slots["verdict"],
        slots["progress"],
        html.Div([slots["tabs"], slots["search"], slots["tools"]], className="page-bar"),
        slots["body"],
        slots["charts"],
        slots["rest"],
    ]
    return dmc.MantineProvider(
        [
            html.Header([html.Div(bar, className="top-bar"), html.Div(id="offline", role="alert")]),
            html.Main(page),
            rollback_dialog(),
            stop_dialog(),
            dmc.NotificationContainer(id="notices", position="bottom-right"),
            dcc.Store(id="action"),
        ],
        theme=THEME,
        defaultColorScheme="auto",
    )

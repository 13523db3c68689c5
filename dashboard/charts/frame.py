"""What all figures share: the step axis, and the incidents and checkpoints drawn along it."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dashboard.page import Address, Figure
from monitor import views
from trainer_agent.protocol import MAX_STEP

# Each colour works on both the light and the dark background. The browser adds the colours of text and grid.
PALETTE = ("#5470f5", "#f08c00", "#12a594", "#d6409f", "#8e5cf0", "#66a80f", "#1c9fd6", "#a1785c")
RED, AMBER, GREEN, GREY = "#ef4444", "#f0a30a", "#1fa971", "#8b93a3"
SEVERITY_COLORS = {"critical": RED, "warning": AMBER}
HEALTH_COLORS = {"healthy": GREEN, "probation": AMBER, "tainted": RED}
INCIDENTS_DRAWN = 20


@dataclass(frozen=True)
class Frame:
    """The steps on show, and what happened in them."""

    first: int
    last: int
    scale: str = ""
    incidents: Sequence[views.IncidentView] = ()
    checkpoints: Sequence[views.CheckpointView] = ()

    def figure(self, traces: list[dict[str, Any]], yaxis: dict[str, Any], **more: Any) -> Figure:
        """`more` may hold `shapes`, a `legend` of (label, colour), a `latest` value and whether it is `slow`."""
        margin = (self.last - self.first) * 0.01
        layout = {
            "xaxis": {"range": [self.first - margin, self.last + margin], "tickformat": ",d", "hoverformat": ",d"},
            "yaxis": yaxis,
            "shapes": [*self._incident_shapes(), *more.pop("shapes", ())],
            "hovermode": more.pop("hovermode", "x unified"),
        }
        if self.last - self.first < 6:
            layout["xaxis"]["dtick"] = 1
        return {"data": traces, "layout": layout, "slow": False, **more}

    def checkpoint_marks(self, y: float) -> dict[str, Any]:
        shown = [each for each in self.checkpoints if self.first <= each.step <= self.last and each.available]
        return {
            "x": [each.step for each in shown],
            "y": [y] * len(shown),
            "mode": "markers",
            "marker": {"symbol": "triangle-up", "size": 8, "color": [HEALTH_COLORS[each.health] for each in shown]},
            "cliponaxis": False,
            "hoverinfo": "skip",
            "meta": "checkpoints",
        }

    def shown_incidents(self) -> list[views.IncidentView]:
        inside = (each for each in self.incidents if each.step >= self.first and each.onset_step <= self.last)
        return sorted(inside, key=lambda each: (each.severity == "critical", each.id))[-INCIDENTS_DRAWN:]

    def _incident_shapes(self) -> list[dict[str, Any]]:
        """From onset to detection. The outline keeps a short one visible on a long run."""
        return [
            {
                "type": "rect",
                "yref": "paper",
                "x0": each.onset_step,
                "x1": each.step,
                "y0": 0,
                "y1": 1,
                "layer": "below",
                "fillcolor": faded(SEVERITY_COLORS[each.severity], 0.11),
                "line": {"width": 1, "color": faded(SEVERITY_COLORS[each.severity], 0.3)},
            }
            for each in self.shown_incidents()
            if not each.dismissed
        ]


def step_range(address: Address, whole: tuple[int, int]) -> tuple[int, int]:
    """`from` and `to` fix the range, and `last` follows the newest steps."""
    first, last = whole
    if recent := address.number("last"):
        first = max(first, last - recent)
    start, end = address.number("from"), address.number("to")
    first, last = first if start is None else start, last if end is None else end
    # Plotly never finishes placing ticks that are closer together than its floats can tell apart.
    return max(0, min(first, MAX_STEP // 2)), max(last, first + 1, 1)


def faded(color: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(color[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def plain(text: str, limit: int = 60) -> str:
    """Plotly reads tags and %{templates} in labels, and users' text must stay text."""
    return html.escape(text if len(text) <= limit else f"{text[: limit - 1]}…", quote=False).replace("%", "&#37;")

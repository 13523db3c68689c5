"""The run at a glance: a lane for each attempt, with its checkpoints and incidents."""

from typing import Any

from dashboard.charts.frame import GREY, HEALTH_COLORS, PALETTE, SEVERITY_COLORS, Frame, plain
from dashboard.page import Figure
from dashboard.story import Story, lineage
from monitor import views

LANES = 6


def shown_attempts(run: views.RunDetail, head: views.AttemptView) -> list[views.AttemptView]:
    """The latest few, and the one on show."""
    latest = sorted(run.attempts, key=lambda each: (each is head, each.number))[-LANES:]
    return sorted(latest, key=lambda each: each.number)


def timeline_figure(frame: Frame, story: Story, head: views.AttemptView) -> Figure:
    attempts, ends = shown_attempts(story.run, head), lineage(story.run, head)
    lanes = {each.number: lane for lane, each in enumerate(attempts)}
    numbers = {each.id: each.number for each in attempts}
    traces = []
    for attempt in attempts:
        lane, start = lanes[attempt.number], max(0, attempt.branch_step)
        end, kept = max(start, attempt.step), max(start, ends.get(attempt.number, start))
        parent = lanes.get(numbers.get(attempt.parent_id or "", -1), lane)
        traces.append(_path([start, start, end], [parent, lane, lane], {"color": GREY, "width": 2, "dash": "3px,3px"}))
        if attempt.number in ends:
            traces.append(
                _path([start, start, min(kept, end)], [parent, lane, lane], {"color": PALETTE[0], "width": 3})
            )
    for incident in frame.shown_incidents():
        if incident.attempt in lanes:
            color = GREY if incident.dismissed else SEVERITY_COLORS[incident.severity]
            title = plain(incident.title, 70)
            trace = _path(
                [incident.onset_step, incident.step], [lanes[incident.attempt]] * 2, {"color": color, "width": 7}
            )
            text = [
                f"Onset at step {incident.onset_step:,}<br>{title}",
                f"Detected at step {incident.step:,}<br>{title}",
            ]
            marker = {
                "symbol": ["line-ns", "diamond"],
                "size": 11,
                "color": color,
                "line": {"width": 2, "color": color},
            }
            traces.append(trace | {"mode": "lines+markers", "marker": marker, "text": text, "hoverinfo": "text"})
    inside = (each for each in story.checkpoints if frame.first <= each.step <= frame.last)
    kept_ones = [each for each in inside if each.available and each.attempt in lanes]
    traces.append(
        {
            "x": [each.step for each in kept_ones],
            "y": [lanes[each.attempt or 0] + 0.3 for each in kept_ones],
            "text": [f"Checkpoint of step {each.step:,}: {each.health}" for each in kept_ones],
            "mode": "markers",
            "marker": {"symbol": "triangle-up", "size": 11, "color": [HEALTH_COLORS[c.health] for c in kept_ones]},
            "hoverinfo": "text",
            "cliponaxis": False,
            "meta": "checkpoints",
        }
    )
    labels = [f"#{number}" for number in lanes]
    yaxis = {"range": [len(lanes) - 0.35, -0.45], "tickvals": list(lanes.values()), "ticktext": labels}
    figure = frame.figure(traces, yaxis | {"showgrid": False}, hovermode="closest")
    figure["layout"]["shapes"] = []
    return figure


def _path(x: list[int], y: list[int], line: dict[str, Any]) -> dict[str, Any]:
    return {"x": x, "y": y, "mode": "lines", "line": line, "hoverinfo": "skip"}

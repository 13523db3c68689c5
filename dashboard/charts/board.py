"""One run's charts on one step axis: their cards, and the reading of their data."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

from dash import html

from dashboard.charts.cards import chart_card, grid, plot, range_tools
from dashboard.charts.catalogue import Chart
from dashboard.charts.frame import GREY, PALETTE, Frame, step_range
from dashboard.charts.heatmaps import COLUMNS, histogram_figure, layers_figure
from dashboard.charts.lines import Line, line_figure
from dashboard.charts.timeline import shown_attempts, timeline_figure
from dashboard.page import Figure, Figures, Visit
from dashboard.parts import muted
from dashboard.story import Story, branches, find_attempt, lineage
from monitor import views
from trainer_agent.protocol import Histogram, Signal

POINTS = 800
BRANCHES_DRAWN = 5
TIMELINE = "timeline"
KEY = {
    "line": "Kept",
    "abandoned": "Abandoned",
    "band": "Baseline",
    "incident": "Onset to detection",
    "healthy": "Healthy checkpoint",
    "probation": "On probation",
    "tainted": "Tainted",
}


class Board:
    """It follows attempt number `attempt`, or the current one. `whole` is the range when the address names none."""

    def __init__(
        self,
        visit: Visit,
        story: Story,
        sections: Mapping[str, Sequence[Chart]],
        attempt: int | None = None,
        whole: tuple[int, int] | None = None,
    ) -> None:
        self._visit, self._story, self._sections = visit, story, sections
        self._head = find_attempt(story.run, attempt)
        self._charts = {chart.key: chart for charts in sections.values() for chart in charts}
        self._branches = branches(story.run, self._head)[-BRANCHES_DRAWN:]
        if attempt is not None:
            self._branches = [each for each in self._branches if each.attempt < attempt]
        end = max([self._head.step, *(each.last for each in self._branches)])
        first, last = step_range(visit.address, whole or (self._first_step(end), end))
        ends = lineage(story.run, self._head)
        drawn = {*ends, *(each.attempt for each in self._branches)}
        incidents = [each for each in story.incidents if each.attempt in drawn]
        checkpoints = [each for each in story.checkpoints if each.attempt in drawn]
        self._frame = Frame(first, last, visit.address.text("scale"), incidents, checkpoints)

    @property
    def keys(self) -> list[str]:
        return [TIMELINE, *self._charts]

    def tools(self) -> list[Any]:
        return range_tools(self._visit.address)

    def cards(self, *, timeline: bool = True) -> list[Any]:
        found: list[Any] = [self._timeline_card()] if timeline else []
        for index, (title, charts) in enumerate(self._sections.items()):
            cards = [chart_card(each.key, each.title, each.name, self._csv(each)) for each in charts]
            found.append(grid(title if index else "", cards, alone=len(self._sections) == 1))
        return found

    def draw(self, keys: Collection[str]) -> Figures:
        frame, charts = self._frame, [chart for key, chart in self._charts.items() if key in keys]
        if TIMELINE in keys:
            yield TIMELINE, timeline_figure(frame, self._story, self._head)
        yield from self._draw_lines([each for each in charts if each.kind == "lines"])
        for chart in charts:
            if chart.kind == "layers":
                found = self._read(list(chart.series.values()), 3 * COLUMNS, frame.first, frame.last)
                yield chart.key, layers_figure(frame, {label: found[name] for label, name in chart.series.items()})
            elif chart.kind == "histogram":
                yield chart.key, self._draw_histogram(chart.name)

    def _first_step(self, end: int) -> int:
        """A log of a resumed run may begin far from zero."""
        names = [name for chart in self._charts.values() for name in chart.series.values()]
        if self._story.checkpoints or any(each.steps for each in self._read(names[:1], 8, 0, end // 4).values()):
            return 0
        return min((each.steps[0] for each in self._read(names, 8, 0, end).values() if each.steps), default=0)

    def _draw_lines(self, charts: Sequence[Chart]) -> Figures:
        if not charts:
            return
        frame, names = self._frame, [name for chart in charts for name in chart.series.values()]
        # The steps just before a zoomed range give its baseline.
        lead = min(frame.first, (frame.last - frame.first) // 4 + 32)
        current = self._read(names, POINTS, frame.first, frame.last)
        before = self._read(names, POINTS // 4, frame.first - lead, frame.first - 1) if lead else {}
        abandoned = {}
        for branch in self._branches:
            first, last = max(branch.first, frame.first), min(branch.last, frame.last)
            if first <= last:
                points = max(20, POINTS * (last - first) // (frame.last - frame.first))
                abandoned[branch.attempt] = self._read(names, points, first, last, branch.attempt)
        for chart in charts:
            alone = chart.name in chart.series.values()
            lines = []
            for index, (label, name) in enumerate(chart.series.items()):
                color = PALETTE[index % len(PALETTE)]
                lines.append(
                    Line(
                        f"attempt {self._head.number}" if alone else label,
                        _joined(before.get(name), current[name]),
                        color,
                    )
                )
                for number, found in abandoned.items():
                    whose = f"attempt {number}" if alone else f"{label}, attempt {number}"
                    lines.append(Line(whose, found[name], GREY, abandoned=True))
            yield chart.key, line_figure(frame, lines, band_for=chart.name if alone else "")

    def _draw_histogram(self, name: str) -> Figure:
        frame, run_id = self._frame, self._story.run.id
        found = self._visit.queries.histograms(run_id, [name], COLUMNS, frame.first, frame.last, self._head.number)
        clipped = name in (Histogram.POLICY_TOKEN, Histogram.POLICY_SEQUENCE)
        names = [Signal.POLICY_BOUND_LOW.value, Signal.POLICY_BOUND_HIGH.value]
        bounds = self._read(names, COLUMNS, frame.first, frame.last) if clipped else {}
        return histogram_figure(frame, found[0], bounds)

    def _read(
        self, names: Sequence[str], points: int, first: int, last: int, attempt: int | None = None
    ) -> dict[str, views.SeriesView]:
        attempt = self._head.number if attempt is None else attempt
        return self._visit.queries.series(self._story.run.id, names, points, first, last, attempt)

    def _csv(self, chart: Chart) -> str:
        query = urlencode({"name": list(chart.series.values()), "attempt": self._head.number}, doseq=True)
        return f"{self._visit.address.to(f'runs/{self._story.run.id}/series.csv')}?{query}" if chart.series else ""

    def _timeline_card(self) -> html.Div:
        story = self._story
        lanes = len(shown_attempts(story.run, self._head))
        present = {"line", "band", *(each.health for each in story.checkpoints)}
        present |= {"abandoned"} if len(story.run.attempts) > 1 else set()
        present |= {"incident"} if story.incidents else set()
        key = [html.Span(text, className=f"key key-{kind}") for kind, text in KEY.items() if kind in present]
        head = html.Div([html.H3("Attempts"), muted(*key)], className="chart-head")
        return html.Div([head, plot(TIMELINE, height=34 + 26 * lanes)], className="card chart timeline")


def _joined(before: views.SeriesView | None, after: views.SeriesView) -> views.SeriesView:
    if before is None:
        return after
    return views.SeriesView.model_construct(steps=before.steps + after.steps, values=before.values + after.values)

"""Line charts, with the baseline band, abandoned branches and a mark for every non-finite value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dashboard.charts.frame import PALETTE, RED, Frame, faded, plain
from dashboard.page import Figure
from dashboard.words import number
from monitor import views
from monitor.rules import baseline_band, signal_for
from trainer_agent.protocol import Signal

# A chart turns logarithmic when its top is this many times its lower values.
LOG_SPREAD = 200
BAND_POINTS = 150
DOTTED_BELOW = 30
# A series that is outside its band this often, with nothing wrong, is on a trend and has no baseline to draw.
TRENDING_SHARE = 0.3


@dataclass(frozen=True)
class Line:
    label: str
    series: views.SeriesView
    color: str = PALETTE[0]
    abandoned: bool = False


def line_figure(frame: Frame, lines: Sequence[Line], band_for: str = "") -> Figure:
    """With `band_for`, the first line gets that series' baseline band, helped by any points before the frame."""
    visible = [(line, *_inside(frame, line.series)) for line in lines]
    values = np.concatenate([np.empty(0), *(values for _, _, values in visible)])
    finite = values[np.isfinite(values)]
    log = _logarithmic(frame.scale, finite)
    low, high = _limits(finite, log)
    bottom, top = (10**low, 10**high) if log else (low, high)
    traces = _band(frame, band_for, lines[0], bottom, top) if band_for else []
    for line, steps, values in sorted(visible, key=lambda each: not each[0].abandoned):
        if len(steps):
            traces += _traces(line, steps, values, bottom, top, dotted=len(steps) < DOTTED_BELOW and not line.abandoned)
    traces.append(frame.checkpoint_marks(bottom))
    yaxis: dict[str, Any] = {"range": [low, high], "type": "log" if log else "linear", "exponentformat": "e"}
    if log and high - low > 1.5:
        yaxis["dtick"] = math.ceil((high - low) / 4)
    current = [(line, values) for line, _, values in visible if not line.abandoned]
    return frame.figure(
        traces,
        yaxis,
        latest=number(current[0][1][-1]) if len(current) == 1 and len(current[0][1]) else "",
        legend=[] if band_for else [(line.label, line.color) for line, _ in current],
        empty=not any(len(steps) for _, steps, _ in visible),
    )


def _inside(frame: Frame, series: views.SeriesView) -> tuple[np.ndarray, np.ndarray]:
    steps, values = np.array(series.steps, np.int64), np.array(series.values, np.float64)
    inside = (steps >= frame.first) & (steps <= frame.last)
    return steps[inside], values[inside]


def _logarithmic(scale: str, finite: np.ndarray) -> bool:
    if not len(finite) or finite.min() < 0 or finite.max() <= 0 or scale == "linear":
        return False
    lower = float(np.quantile(finite, 0.1, method="lower"))
    return scale == "log" or (lower > 0 and finite.max() / LOG_SPREAD > lower)


def _limits(finite: np.ndarray, log: bool) -> tuple[float, float]:
    if not len(finite):
        return 0, 1
    shown = np.log10(finite[finite > 0]) if log else finite
    # Room is left for the margin below the largest float.
    low, high = np.clip([shown.min(), shown.max()], *((-280, 250) if log else (-1e300, 1e300))).tolist()
    if high == low == 0 and not log:
        return -0.1, 1.1
    # A ratio that stays within rounding of 1 should look flat, not wild.
    # Far from 1, the labels of so narrow an axis would be too long to fit.
    least = abs(high) * (1e-3 if 0.1 <= abs(high) < 1e4 else 0.05)
    margin = max((high - low) * 0.1, 0.05 if log else least)
    return low - margin, high + margin


def _traces(
    line: Line, steps: np.ndarray, values: np.ndarray, bottom: float, top: float, *, dotted: bool
) -> list[dict[str, Any]]:
    broken = ~np.isfinite(values)
    width = 1.6 if len(steps) < 300 else 1.1
    trace: dict[str, Any] = {
        "name": plain(line.label),
        "x": steps.tolist(),
        "y": np.where(broken, np.nan, values).tolist(),
        "mode": "lines+markers" if dotted or len(steps) == 1 else "lines",
        "line": {"color": line.color, "width": width, "simplify": False},
        "marker": {"size": 4},
        "opacity": 0.85 if line.abandoned else 1 if len(steps) < 600 else 0.75,
        "hovertemplate": "%{y:.5~g}",
        "meta": "abandoned" if line.abandoned else "line",
    }
    if not broken.any():
        return [trace]
    # A finite value between two gaps is no line, and would vanish without a dot.
    lonely = ~broken & np.r_[True, broken[:-1]] & np.r_[broken[1:], True]
    trace |= {"mode": "lines+markers", "marker": {"size": (4 * lonely).tolist(), "line": {"width": 0}}}
    marks = {
        "name": plain(line.label),
        "x": steps[broken].tolist(),
        "y": np.where(values[broken] < 0, bottom, top).tolist(),
        "text": [number(value) for value in values[broken].tolist()],
        "mode": "markers",
        "marker": {"symbol": "x", "size": 8, "color": RED},
        "cliponaxis": False,
        "hovertemplate": "%{text}",
        "meta": "non-finite",
    }
    return [trace, marks]


def _band(frame: Frame, name: str, line: Line, bottom: float, top: float) -> list[dict[str, Any]]:
    """Where a point stands for many, the edges follow the ordinary lows and the ordinary highs."""
    steps, values = np.array(line.series.steps, np.int64), np.array(line.series.values, np.float64)
    if len(steps) < DOTTED_BELOW or signal_for(name) == Signal.LEARNING_RATE:
        return []
    starts = np.arange(0, len(steps), -(-len(steps) // BAND_POINTS))
    at = steps[starts].tolist()
    lows, highs = baseline_band(name, at, np.fmin.reduceat(values, starts).tolist())
    if len(starts) < len(steps):
        _, highs = baseline_band(name, at, np.fmax.reduceat(values, starts).tolist())
    edges = np.array([lows, highs], np.float64)
    armed = np.isfinite(edges).all(axis=0)
    calm = armed & (steps[starts] < min((each.onset_step for each in frame.shown_incidents()), default=math.inf))
    outside = (values[starts] < edges[0]) | (values[starts] > edges[1])
    if not armed.any() or outside[calm].sum() > TRENDING_SHARE * calm.sum():
        return []
    x, (lower, upper) = steps[starts][armed].tolist(), edges[:, armed].clip(bottom, top).tolist()
    end = [int(steps[-1])]
    outline = {"x": x + end + end + x[::-1], "y": upper + upper[-1:] + lower[-1:] + lower[::-1]}
    fill = {"mode": "none", "fill": "toself", "fillcolor": faded(line.color, 0.11)}
    return [outline | fill | {"hoverinfo": "skip", "meta": "band"}]

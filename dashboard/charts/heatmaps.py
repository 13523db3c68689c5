"""Heat maps over time: ratio histograms, and the gradient norm of each layer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dashboard.charts.frame import AMBER, GREY, PALETTE, RED, Frame, faded, plain
from dashboard.page import Figure
from dashboard.words import number
from monitor import views
from trainer_agent.protocol import HISTOGRAM_EDGES

COLUMNS = 200
ROWS = 41
# Mere rounding then shows as a thin line.
LEAST_REACH = 0.002
# The two open-ended bins are drawn as wide as their neighbours.
EDGES = np.array([-40.0, *HISTOGRAM_EDGES, 40.0])
# By the logarithm of the share, so that a single token in the tail shows.
DENSITY = [[0, faded(PALETTE[0], 0.2)], [0.45, faded(PALETTE[0], 0.38)], [0.75, PALETTE[0]], [1, "#9c36e0"]]
GROWTH = [[0, faded(PALETTE[0], 0.9)], [0.5, faded(GREY, 0.12)], [0.72, faded(AMBER, 0.85)], [1, RED]]
RATIO_TICKS = [1 + 10.0**power for power in range(-5, 0)] + [1.5, 2, 10, 100, 1e4, 1e8, 1e16]


def histogram_figure(frame: Frame, histogram: views.HistogramView, bounds: Mapping[str, views.SeriesView]) -> Figure:
    """The axis is the log ratio: linear across the ordinary spread, logarithmic in the tails."""
    if not histogram.steps:
        return frame.figure([], {"visible": False}, empty=True)
    counts = np.array(histogram.counts, np.float64)
    finite, totals = counts[:, :-1], np.maximum(counts.sum(axis=1), 1)
    limits = {name: _log_bound(series) for name, series in bounds.items()}
    # Clip bounds, where there are any, lie in the linear part.
    unit = max([_ordinary_spread(finite), *(abs(ys[-1]) / 2 for _, ys in limits.values() if ys)])
    used = np.flatnonzero(finite.any(axis=0))
    extremes = [
        *EDGES[used],
        *EDGES[used + 1],
        2 * unit,
        LEAST_REACH,
        *(1.2 * y for _, ys in limits.values() for y in ys),
    ]
    reach = math.asinh(max(map(abs, extremes)) / unit) * 1.05
    rows = np.linspace(-reach, reach, ROWS + 1)
    shares = finite @ _overlaps(unit * np.sinh(rows)) / totals[:, None]
    logs = np.log10(shares, out=np.full_like(shares, np.nan), where=shares > 0).round(2)
    heat = {
        "type": "heatmap",
        "x": _column_edges(frame, histogram.steps),
        "y": rows.tolist(),
        "z": logs.T.tolist(),
        "zmin": -4,
        "zmax": 0,
        "colorscale": DENSITY,
        "showscale": False,
        "hoverinfo": "skip",
    }
    traces = [heat, _summary(histogram.steps, finite)]
    for steps, values in limits.values():
        line = {"color": AMBER, "width": 1.3, "dash": "4px,3px", "shape": "hv"}
        y = [math.asinh(value / unit) for value in values]
        traces.append({"x": steps, "y": y, "mode": "lines", "line": line, "hoverinfo": "skip", "meta": "bound"})
    broken = [step for step, row in zip(histogram.steps, histogram.counts, strict=True) if row[-1]]
    traces += [_broken_marks(broken, reach), frame.checkpoint_marks(-reach)]
    drawn = [number(math.exp(values[-1])) for _, values in limits.values() if values]
    legend = [(f"clip at {' and '.join(drawn)}", AMBER)] if drawn else []
    return frame.figure(traces, {"range": [-reach, reach], **_ratio_ticks(unit, reach)}, legend=legend, slow=True)


def layers_figure(frame: Frame, layers: Mapping[str, views.SeriesView]) -> Figure:
    """Each cell is a layer's largest norm there, against that layer's own median."""
    logged = np.unique(np.concatenate([np.array(each.steps, np.int64) for each in layers.values()]))
    if not len(logged):
        return frame.figure([], {"visible": False}, empty=True)
    # Wide enough that thinning has left each layer a peak in each column.
    width = max(1, -(-int(logged[-1] - logged[0] + 1) // (COLUMNS // 2)))
    ends = np.unique(np.minimum(logged[0] + ((logged - logged[0]) // width + 1) * width - 1, logged[-1]))
    peaks = np.full((len(layers), len(ends)), np.nan)
    for row, series in zip(peaks, layers.values(), strict=True):
        values = np.array(series.values, np.float64)
        np.fmax.at(row, np.searchsorted(ends, series.steps), np.where(np.isfinite(values), values, np.inf))
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        usual = [np.median(kept) if len(kept := row[np.isfinite(row) & (row > 0)]) else 1.0 for row in peaks]
        growth = np.log10(peaks / np.array(usual)[:, None]).clip(-1, 1).round(2)
    names = list(layers)
    heat = {
        "type": "heatmap",
        "x": _column_edges(frame, ends.tolist()),
        "z": growth.tolist(),
        "text": [
            [f"{name}: {number(peak)}" for peak in row]
            for name, row in zip(map(plain, names), peaks.tolist(), strict=True)
        ],
        "zmin": -1,
        "zmax": 1,
        "colorscale": GROWTH,
        "showscale": False,
        "ygap": 1 if len(names) < 20 else 0,
        "hoverongaps": False,
        "hovertemplate": "%{text}<extra></extra>",
    }
    ticks = list(range(0, len(names), -(-len(names) // 8)))
    labels = [_short_layer(names[index]) for index in ticks]
    yaxis = {"range": [len(names) - 0.5, -0.5], "tickvals": ticks, "ticktext": labels, "showgrid": False}
    traces = [heat, _broken_marks(ends[np.isinf(peaks).any(axis=0)].tolist(), -0.5)]
    legend = [("a tenth of its median", PALETTE[0]), ("ten times", RED)]
    return frame.figure(traces, yaxis, legend=legend, hovermode="closest", slow=True)


def _short_layer(name: str) -> str:
    parts = name.split(".")
    return plain(f"#{parts[-1]}" if parts[-1][:1].isdigit() else parts[-1].removesuffix("_tokens"), 7)


def _broken_marks(steps: list[int], y: float) -> dict[str, Any]:
    marker = {"symbol": "x", "size": 8, "color": RED}
    hover = {"hovertemplate": "non-finite values<extra></extra>", "meta": "non-finite"}
    return {"x": steps, "y": [y] * len(steps), "mode": "markers", "marker": marker, "cliponaxis": False, **hover}


def _column_edges(frame: Frame, ends: Sequence[int]) -> list[float]:
    width = ends[1] - ends[0] if len(ends) > 1 else 1
    return [max(frame.first - 1, ends[0] - width) + 0.5, *(step + 0.5 for step in ends)]


def _log_bound(series: views.SeriesView) -> tuple[list[int], list[float]]:
    points = [(step, value) for step, value in zip(series.steps, series.values, strict=True) if 0 < value < 1e17]
    return [step for step, _ in points], [math.log(value) for _, value in points]


def _quantile_bins(finite: np.ndarray, share: float) -> np.ndarray:
    sums = finite.cumsum(axis=1)
    # Indexed outside the call, or mypy takes minutes to match NumPy's overloads.
    totals = sums[:, -1:]
    return (sums >= np.maximum(share * totals, 1)).argmax(axis=1)


def _ordinary_spread(finite: np.ndarray) -> float:
    """Half the width of the middle 80%, in the calmer columns."""
    widths = EDGES[_quantile_bins(finite, 0.9) + 1] - EDGES[_quantile_bins(finite, 0.1)]
    return float(np.quantile(widths, 0.25)) / 2


def _overlaps(rows: np.ndarray) -> np.ndarray:
    """The share of each bin that falls into each row."""
    # Indexed outside the calls, or mypy takes minutes to match NumPy's overloads.
    bin_lows, bin_highs, row_lows, row_highs = EDGES[:-1, None], EDGES[1:, None], rows[:-1], rows[1:]
    shared = np.minimum(bin_highs, row_highs) - np.maximum(bin_lows, row_lows)
    return np.asarray(shared.clip(0) / (bin_highs - bin_lows))


def _summary(steps: list[int], finite: np.ndarray) -> dict[str, Any]:
    """An unseen line that tells a column's spread on hover."""
    lows = [np.exp(EDGES[_quantile_bins(finite, share)]).tolist() for share in (0, 0.01)]
    highs = [np.exp(EDGES[_quantile_bins(finite, share) + 1]).tolist() for share in (1, 0.99)]
    text = [
        f"98% within {number(low)} to {number(high)}<br>all within {number(least)} to {number(most)}" if any_ else ""
        for least, low, most, high, any_ in zip(*lows, *highs, finite.sum(axis=1), strict=True)
    ]
    hover = {"text": text, "hovertemplate": "%{text}<extra></extra>"}
    return {"x": steps, "y": [0] * len(steps), "mode": "lines", "line": {"width": 0}, **hover}


def _ratio_ticks(unit: float, reach: float) -> dict[str, Any]:
    ticks, previous = {0.0: "1"}, 0.0
    for ratio in RATIO_TICKS:
        place = math.asinh(math.log(ratio) / unit)
        if previous + reach / 4 < place <= reach:
            ticks |= {place: number(ratio) if ratio >= 1.00005 else "1+1e-5", -place: _inverse(ratio)}
            previous = place
    return {"tickvals": list(ticks), "ticktext": list(ticks.values()), "showgrid": False}


def _inverse(ratio: float) -> str:
    return "1-1e-5" if ratio < 1.00005 else number(float(f"{1 / ratio:.2g}") if ratio > 1.05 else 2 - ratio)

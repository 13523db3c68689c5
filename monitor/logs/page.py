"""The report as one HTML page with no scripts and no outside files, fit to attach to a bug report."""

import math
from html import escape
from importlib.resources import files

import numpy as np

from monitor.logs import series as shared
from monitor.logs.analysis import Report
from monitor.logs.series import Series, short
from monitor.rules import Incident, runbook_text

_WIDTH, _HEIGHT, _LEFT, _TOP = 400, 120, 58, 8
_MOST_INCIDENTS = 200
_MOST_ABANDONED = 10


def document(sections: list[str]) -> str:
    style = files("monitor.logs").joinpath("page.css").read_text(encoding="utf-8")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Steadyrun report</title><style>{style}</style></head>
<body><main><p class="brand">Steadyrun report</p>{"".join(sections)}</main></body></html>
"""


def section(report: Report) -> str:
    level, sentence = shared.verdict(report)
    notes = "".join(f"<p class='muted'>{escape(note)}</p>" for note in [shared.extent(report), *shared.notes(report)])
    incidents = shared.worst_first(report)
    cards = [_incident(report, attempt, incident) for attempt, incident in incidents[:_MOST_INCIDENTS]]
    # The worst incident leads; the charts then come before the long tail.
    others = f"<h2>Other incidents</h2>{''.join(cards[1:])}" if cards[1:] else ""
    if len(incidents) > _MOST_INCIDENTS:
        others += f"<p class='muted'>{len(incidents) - _MOST_INCIDENTS} more are in <code>--json</code>.</p>"
    return f"""<section><h1>{escape(report.file)}</h1>{notes}<p class="verdict {level}">{escape(sentence)}</p>
{"".join(cards[:1])}<h2>Signals</h2>{_charts(report)}{others}{_coverage(report)}</section>"""


def _incident(report: Report, attempt: int, incident: Incident) -> str:
    advice = shared.remedy(incident)
    return f"""<article class="incident {incident.severity}">
<h3><span class="badge">{incident.severity}</span>{escape(incident.title)}</h3>
<p class="muted">{escape(shared.timing(report, attempt, incident))} Rule: {escape(incident.rule)}.</p>
<p>{escape(incident.explanation)}</p>{f"<p><b>What to do.</b> {escape(advice)}</p>" if advice else ""}
<details><summary>Runbook: {incident.cause}</summary><pre>{escape(runbook_text(incident.cause))}</pre></details>
</article>"""


def _charts(report: Report) -> str:
    attempts = report.log.attempts
    kept = {series.key: series for series in shared.series_of(report, attempts[-1].lineage())}
    abandoned: dict[str, list[Series]] = {}
    for attempt in attempts[:-1][-_MOST_ABANDONED:]:
        for series in shared.series_of(report, [(attempt, math.inf)]):
            abandoned.setdefault(series.key, []).append(series)
    steps = [step for attempt in attempts for step in attempt.parts]
    charts = (_chart(report, kept.get(key), abandoned.get(key, []), min(steps), max(steps)) for key in kept | abandoned)
    legend = "Shading runs from a symptom's onset to its incident's end. A red tick is a non-finite value."
    legend += " Grey lines are attempts that were abandoned." if abandoned else ""
    return f"<p class='muted'>{legend}</p><div class='charts'>{''.join(charts)}</div>"


def _chart(report: Report, kept: Series | None, abandoned: list[Series], first: int, last: int) -> str:
    lines = [*abandoned, *([kept] if kept else [])]
    key, signal = lines[0].key, lines[0].signal
    scale = Series(key, signal, np.empty(0), np.concatenate([line.values for line in lines]))
    bottom = _TOP + _HEIGHT

    def x(step: float) -> float:
        return _LEFT + (min(max(step, first), last) - first) / max(last - first, 1) * _WIDTH

    shapes = []
    for severity, start, end in shared.spans(report, key, last)[-_MOST_INCIDENTS:]:
        width = max(x(end) - x(start), 2)
        shapes.append(
            f"<rect class='{severity}' x='{x(start):.1f}' y='{_TOP}' width='{width:.1f}' height='{_HEIGHT}'/>"
        )
    low, high = scale.limits
    middle = math.sqrt(low) * math.sqrt(high) if scale.logarithmic else low / 2 + high / 2
    for height, value in ((0, low), (0.5, middle), (1, high))[: 3 if high > low else 1]:
        y = bottom - height * _HEIGHT
        label = "≤" * (height == 0 and bool((scale.finite < low).any())) + short(value)
        shapes.append(f"<path class='grid' d='M{_LEFT} {y}h{_WIDTH}'/>")
        shapes.append(f"<text x='{_LEFT - 6}' y='{y + 4}' text-anchor='end'>{label}</text>")
    for step in _ticks(first, last):
        shapes.append(f"<text x='{x(step):.1f}' y='{bottom + 16}' text-anchor='middle'>{step:,}</text>")
    for line in lines:
        points, broken = [], []
        # Each span's extremes, in their order: no spike is lost, and the page stays small.
        for _, steps, values in line.buckets(first, last, _WIDTH):
            finite = np.isfinite(values)
            if not finite.all():
                broken.append(f"M{x(steps[~finite][0]):.1f} {_TOP}v10")
            if finite.any():
                steps, heights = steps[finite], scale.heights(values[finite])
                for at in sorted({heights.argmin(), heights.argmax()}):
                    points.append(f"{x(steps[at]):.1f},{bottom - heights[at] * _HEIGHT:.1f}")
        shapes.append(
            f"<polyline class='{'kept' if line is kept else 'gone'}' points='{' '.join(points + points[-1:])}'/>"
        )
        shapes.append(f"<path class='broken' d='{''.join(broken)}'/>" if broken else "")

    details = [signal] * (signal not in (None, key)) + ["log scale"] * scale.logarithmic
    return f"""<figure><figcaption><b>{escape(key)}</b><span>{escape(", ".join(map(str, details)))}</span></figcaption>
<svg viewBox="0 0 {_LEFT + _WIDTH + 22} {bottom + 22}" role="img" aria-label="{escape(key)} by step">
{"".join(shapes)}</svg></figure>"""


def _ticks(first: int, last: int) -> range:
    rough = max((last - first) / 6, 1)
    power = 10 ** int(math.log10(rough))
    stride = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return range(first + -first % stride, last + 1, stride)


def _coverage(report: Report) -> str:
    def table(head: tuple[str, str], rows: dict[str, str]) -> str:
        body = "".join(f"<tr><td>{escape(left)}</td><td>{escape(right)}</td></tr>" for left, right in rows.items())
        return f"<table><tr><th>{head[0]}</th><th>{head[1]}</th></tr>{body}</table>" if rows else ""

    lacking = {rule: " or ".join(signals) for rule, signals in report.lacking.items()}
    unused = [key for key in report.log.keys if key not in report.recognised]
    return f"""<h2>What the rules could see</h2><div class="tables">
{table(("Logged key", "Taken as"), report.recognised)}{table(("Rule without input", "Needs"), lacking)}</div>
<details><summary>{shared.plural(len(unused), "other key")}; <code>--map KEY=SIGNAL</code> puts one to use</summary>
<pre>{escape(", ".join(unused[:2000]))}</pre></details>"""

"""Which charts a run gets, whatever framework named its series."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from monitor import views
from monitor.rules import signal_for
from monitor.rules.keys import get_misleading_keys, lookup
from trainer_agent.protocol import (
    GRAD_NORM_BY_LAYER,
    MISMATCH_BY_POSITION,
    MISMATCH_BY_PROBABILITY,
    Histogram,
    Signal,
)

TITLES = {
    Signal.REWARD: "Reward",
    Signal.LOSS: "Loss",
    Signal.ENTROPY: "Entropy",
    Signal.RESPONSE_LENGTH: "Response length",
    Signal.TRUNCATED: "Truncated responses",
    Signal.ZERO_VARIANCE_GROUPS: "Groups with equal rewards",
    Signal.STEP_SECONDS: "Seconds per step",
    Signal.GRAD_NORM: "Gradient norm",
    Signal.GRAD_CLIP_FREQUENCY: "Gradient clip frequency",
    Signal.UPDATE_SKIPPED: "Skipped updates",
    Signal.LEARNING_RATE: "Learning rate",
    Signal.POLICY_KL: "Policy KL",
    Signal.POLICY_CLIP_FRACTION: "Tokens clipped",
    Signal.POLICY_ESS: "Effective sample size",
    Signal.POLICY_TAIL_FRACTION: "Policy ratio tails",
    Signal.POLICY_LOG_RATIO_MAX: "Largest log ratio",
    Signal.MULT_PROB_ERROR: "Probability error",
    Signal.MISMATCH_ABS_MEAN: "Sampler mismatch",
    Signal.MISMATCH_K3: "Mismatch KL (k3)",
    Signal.MISMATCH_K1: "Mismatch KL (k1)",
    Signal.MISMATCH_PROB_GAP: "Probability gap",
    Signal.SAMPLER_LAG: "Sampler lag",
}
MISMATCHES = (
    Signal.MISMATCH_ABS_MEAN,
    Signal.MULT_PROB_ERROR,
    Signal.MISMATCH_K3,
    Signal.MISMATCH_PROB_GAP,
    Signal.MISMATCH_K1,
)
HISTOGRAM_TITLES: dict[str, str] = {
    Histogram.POLICY_TOKEN: "Policy ratio by token",
    Histogram.POLICY_SEQUENCE: "Policy ratio by sequence",
    Histogram.MISMATCH_TOKEN: "Mismatch ratio by token",
    Histogram.MISMATCH_SEQUENCE: "Mismatch ratio by sequence",
}
EVALUATION = re.compile(r"(eval|val|validation|test)[/_-].*(score|acc|reward|loss|pass)", re.IGNORECASE)
OTHERS_SHOWN = 6
# A run with no more charts than this needs no headings between them.
FEW_CHARTS = 12


@dataclass(frozen=True)
class Chart:
    kind: Literal["lines", "layers", "histogram"]
    # The series, the family's prefix or the histogram.
    name: str
    title: str
    # Series by the label that each has in this chart.
    series: dict[str, str] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return f"{self.kind}:{self.name}"


def line_chart(name: str) -> Chart:
    signal = signal_for(name)
    title = TITLES.get(signal, name) if signal else "Evaluation" if EVALUATION.match(name) else name
    return Chart("lines", name, title, {name: name})


def histogram_chart(name: str) -> Chart:
    return Chart("histogram", name, HISTOGRAM_TITLES.get(name, name))


def logged_names(names: Collection[str]) -> dict[Signal, str]:
    """The series that best carries each signal."""
    usable_names = set(names) - get_misleading_keys(names)
    ranked = sorted(((found[1], found[0], name) for name in usable_names if (found := lookup(name))), reverse=True)
    return {signal: name for _, signal, name in ranked}


def evidence_charts(run: views.RunDetail, incident: views.IncidentView) -> list[Chart]:
    names = [each.series for each in incident.evidence]
    # The commonest reason for unstable updates, whether or not a rule has named it.
    if incident.cause == "optimization":
        names.append(logged_names(run.series).get(Signal.LEARNING_RATE, ""))
    return [line_chart(name) for name in dict.fromkeys(names) if name in run.series]


def overview(run: views.RunDetail, first: Sequence[Chart] = ()) -> dict[str, list[Chart]]:
    """Charts by section, each once. Those in `first` lead."""
    logged = logged_names(run.series)

    def lines(*signals: Signal) -> list[Chart]:
        return [line_chart(logged[signal]) for signal in signals if signal in logged]

    def histograms(*names: str) -> list[Chart]:
        return [histogram_chart(name) for name in names if name in run.histograms]

    evaluations = [line_chart(name) for name in run.series if EVALUATION.match(name)]
    vital = [
        *first,
        *(lines(Signal.REWARD) or lines(Signal.LOSS)),
        *evaluations[:1],
        *lines(Signal.GRAD_NORM),
        *lines(*MISMATCHES)[:1],
        *histograms(Histogram.POLICY_TOKEN),
        *lines(Signal.GRAD_CLIP_FREQUENCY, Signal.ENTROPY, Signal.POLICY_CLIP_FRACTION, Signal.LEARNING_RATE),
    ]
    sections = {
        "Vital signs": list({each.key: each for each in vital}.values())[:6],
        "Gradients": [
            *lines(Signal.GRAD_NORM, Signal.GRAD_CLIP_FREQUENCY),
            *family(run, GRAD_NORM_BY_LAYER, "Gradient norm by layer"),
            *lines(Signal.LEARNING_RATE),
        ],
        "Policy ratio: current against old weights": [
            *histograms(Histogram.POLICY_TOKEN, Histogram.POLICY_SEQUENCE),
            *lines(Signal.POLICY_CLIP_FRACTION, Signal.POLICY_KL, Signal.POLICY_ESS, Signal.POLICY_TAIL_FRACTION),
            *lines(Signal.POLICY_LOG_RATIO_MAX),
        ],
        "Mismatch: trainer against sampler": [
            *histograms(Histogram.MISMATCH_TOKEN, Histogram.MISMATCH_SEQUENCE),
            *lines(*MISMATCHES)[:3],
            *family(run, MISMATCH_BY_POSITION, "Mismatch by token position"),
            *family(run, MISMATCH_BY_PROBABILITY, "Mismatch by token probability"),
        ],
        "Outcome and pace": [
            *lines(Signal.REWARD, Signal.LOSS, Signal.ENTROPY, Signal.RESPONSE_LENGTH, Signal.TRUNCATED),
            *lines(Signal.ZERO_VARIANCE_GROUPS, Signal.UPDATE_SKIPPED, Signal.SAMPLER_LAG, Signal.STEP_SECONDS),
            *evaluations[:3],
        ],
    }
    charted = {name for charts in sections.values() for chart in charts for name in chart.series.values()}
    others = [name for name in run.series if name not in charted and (not signal_for(name) or len(charted) < 6)]
    sections["Other series"] = [line_chart(name) for name in others[:OTHERS_SHOWN]]
    seen: set[str] = set()
    for title, charts in sections.items():
        sections[title] = [each for each in charts if each.key not in seen]
        seen.update(each.key for each in charts)
    if len(seen) <= FEW_CHARTS:
        return {"": [chart for charts in sections.values() for chart in charts]}
    return {title: charts for title, charts in sections.items() if charts}


def family(run: views.RunDetail, prefix: str, title: str) -> list[Chart]:
    names = sorted((name for name in run.series if name.startswith(prefix)), key=_natural)
    series = {name.removeprefix(prefix): name for name in names}
    return [Chart("layers" if prefix == GRAD_NORM_BY_LAYER else "lines", prefix, title, series)] if names else []


def _natural(name: str) -> list[str | float]:
    return [float(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+(?:\.[0-9]+)?)", name))]

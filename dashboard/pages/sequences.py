"""The sequences on which trainer and sampler disagree most, coloured token by token."""

import math
from typing import Any

from dash import html
from pydantic import BaseModel, TypeAdapter, ValidationError

from dashboard.charts.frame import PALETTE, RED, faded
from dashboard.parts import card, muted
from dashboard.words import number
from monitor import views
from monitor.queries import Queries
from trainer_agent.protocol import WORST_SEQUENCES

SHOWN = 6
STEPS_READ = 20
TOKENS_SHOWN = 64
# Below the first, a gap is rounding and not worth showing. Below the second it stays pale, even if it is the worst.
LEAST_GAP = 0.005
FULL_COLOR_GAP = 0.5


class Window(BaseModel):
    gap: float
    start: int = 0
    token_ids: list[int] | None = None
    sampler_logprobs: list[float | None]
    trainer_logprobs: list[float | None]


WINDOWS = TypeAdapter(list[Window])


def worst_sequences(queries: Queries, run_id: str, incident: views.IncidentView) -> Any:
    first = max(incident.onset_step, incident.step - STEPS_READ)
    found = []
    for detail in queries.details(run_id, WORST_SEQUENCES, first, incident.step, incident.attempt, STEPS_READ):
        try:
            found += [(detail.step, window) for window in WINDOWS.validate_python(detail.value)]
        except ValidationError:
            continue  # Any client may send details, in any shape.
    # A group often samples the same response several times.
    distinct = {(step, str(window)): (step, window) for step, window in found if not window.gap < LEAST_GAP}
    if not distinct:
        return None
    worst = sorted(distinct.values(), key=lambda each: -each[1].gap)[:SHOWN]
    full = max([FULL_COLOR_GAP, *(window.gap for _, window in worst if math.isfinite(window.gap))])
    key: list[Any] = [
        "Each box is a token: its id, over the trainer's logprob minus the sampler's. ",
        html.Span("Less likely to the trainer", className="key key-less"),
        html.Span("More likely", className="key key-more"),
    ]
    rows = [_sequence(step, window, full) for step, window in worst]
    return card("Worst sequences", html.P(key, className="muted"), html.Div(rows, className="sequences"))


def _sequence(step: int, window: Window, full: float) -> html.Div:
    tokens = []
    pairs = list(zip(window.sampler_logprobs, window.trainer_logprobs, strict=False))[:TOKENS_SHOWN]
    for index, (sampler, trainer) in enumerate(pairs):
        name = str(window.token_ids[index]) if index < len(window.token_ids or ()) and window.token_ids else "·"
        if sampler is None or trainer is None:
            tokens.append(html.Span(name, className="token masked", title="Outside the mask"))
            continue
        gap = trainer - sampler
        strength = min(1, abs(gap) / full) ** 0.6 if math.isfinite(gap) else 1
        tokens.append(
            html.Span(
                [name, html.Small(f"{gap:+.2f}" if abs(gap) < 1000 else number(gap))],
                className="token",
                style={"background": faded(PALETTE[0] if gap > 0 else RED, round(0.04 + 0.6 * strength, 2))},
                title=f"Position {window.start + index}: sampler {number(sampler)}, trainer {number(trainer)}",
            )
        )
    about = html.Div([html.B(f"Step {step:,}"), muted(f"largest gap {number(window.gap)}")])
    return html.Div([about, html.Div(tokens, className="tokens")], className="sequence")

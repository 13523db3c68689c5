"""Which rules a run's logged keys can feed."""

from collections.abc import Collection
from dataclasses import dataclass

from monitor.rules.gauges import GAP, GAUGES, PROB_ERROR
from trainer_agent.protocol import Signal

# Any one of a rule's signals is enough.
_INPUTS: dict[str, list[Signal]] = {
    "non_finite": [Signal.GRAD_NORM, Signal.LOSS, Signal.UPDATE_SKIPPED],
    "grad_spike": [Signal.GRAD_NORM],
    **{watch.rule: list(gauge.sources) for gauge in GAUGES for watch in gauge.watches},
    "learning_rate_rise": [Signal.LEARNING_RATE],
    "eval_drop": [Signal.EVAL_SCORE],
    "no_signal": [Signal.GRAD_NORM, Signal.ZERO_VARIANCE_GROUPS, Signal.TOKENS],
    "mismatch_spike": list(GAP.sources),
    "mismatch_from_start": [*GAP.sources, *PROB_ERROR.sources],
    "logprobs_shifted": [Signal.MISMATCH_SHIFTED],
    "logprob_placeholders": [Signal.MISMATCH_PLACEHOLDERS],
    "sampler_lag": [Signal.SAMPLER_LAG],
}


@dataclass(frozen=True, slots=True)
class Coverage:
    # Each logged key that is followed, with its signal.
    recognised: dict[str, str]
    # Each rule that has had no input, with the signals of which it needs one.
    lacking: dict[str, list[str]]
    framework: str | None


def missing_inputs(signals: Collection[str], timed: bool) -> dict[str, list[str]]:
    lacking = {rule: [str(s) for s in inputs] for rule, inputs in _INPUTS.items() if not set(inputs) & set(signals)}
    return lacking if timed else {**lacking, "stall": ["heartbeats"]}

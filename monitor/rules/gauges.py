"""Which series are followed, on what scale, and how far each must move to matter."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import copysign, exp, inf, log, sqrt

from trainer_agent.protocol import Signal

UP, DOWN = 1, -1
# Far beyond any real value, and small enough for sums of squares not to overflow.
_LARGEST = 1e100


@dataclass(frozen=True, slots=True)
class Watch:
    """A move in one direction. Sizes are logarithms of factors, or differences on a linear gauge."""

    rule: str
    direction: int
    # Worth a warning by itself, once it has lasted for `rows` logged values...
    size: float
    # ...or enough to corroborate harm that shows in reward or loss.
    hint: float = inf
    rows: int = 8
    # A move that stays short of this value is harmless, whatever its factor.
    limit: float | None = None


@dataclass(frozen=True, slots=True)
class Gauge:
    name: str
    label: str
    # The signals that can feed it, best first, each with its conversion to the gauge's unit.
    sources: dict[Signal, Callable[[float], float] | None] = field(default_factory=dict)
    watches: tuple[Watch, ...] = ()
    # With a floor, the gauge reads log(value + floor); with a floor of 0, values of 0 are passed over.
    floor: float | None = None
    # Medians rather than means.
    robust: bool = True
    # An outcome is compared with the best level that it has held, and sizes are shares of that level.
    outcome: bool = False
    # Values needed for a first baseline.
    least: int = 6
    levels: int = 5
    # A slow drift this far from the baseline is still ordinary, so its onset is put shortly before it got further.
    leeway: float = 0.0

    def read(self, value: float) -> float | None:
        """A value on the gauge's scale; None if it has no place there."""
        if not -_LARGEST < value < _LARGEST:
            value = copysign(_LARGEST, value)
        if self.floor is None:
            return value
        value += self.floor
        return log(value) if value > 0 else None

    def unread(self, reading: float) -> float:
        if self.floor is None:
            return reading
        value = exp(min(reading, 700)) - self.floor
        return value if value > self.floor * 1e-6 else 0.0


def _root(divergence: float) -> float:
    return sqrt(abs(divergence))


REWARD = Gauge(
    "reward",
    "reward",
    {Signal.REWARD: None},
    (Watch("reward_drop", DOWN, 0.2),),
    robust=False,
    outcome=True,
    least=3,
)
LOSS = Gauge("loss", "loss", {Signal.LOSS: None}, (Watch("loss_rise", UP, 0.06),), outcome=True, least=4)
GRAD_NORM = Gauge(
    "grad_norm",
    "gradient norm",
    {Signal.GRAD_NORM: None},
    (Watch("grad_rise", UP, log(4), log(1.5), rows=6),),
    floor=0,
    leeway=log(2),
)
ENTROPY = Gauge(
    "entropy",
    "entropy",
    {Signal.ENTROPY: None},
    (Watch("entropy_rise", UP, log(3), log(1.5)), Watch("entropy_fall", DOWN, log(10), log(3))),
    floor=1e-6,
    # Far too high a learning rate blows it up within the first few steps.
    least=3,
    leeway=log(2),
)
LENGTH = Gauge(
    "length",
    "response length",
    {Signal.RESPONSE_LENGTH: None},
    (Watch("length_rise", UP, log(3), log(1.5)), Watch("length_fall", DOWN, log(4), log(2))),
    floor=0,
    levels=4,
)
TRUNCATION = Gauge(
    "truncation",
    "share of truncated responses",
    {Signal.TRUNCATED: None},
    (Watch("truncation_rise", UP, 0.5, 0.25),),
    levels=4,
)
# Both mismatch gauges are in about the unit of a mean absolute logprob gap. The floor hides float32 rounding.
GAP = Gauge(
    "gap",
    "sampler-trainer mismatch",
    {
        Signal.MISMATCH_ABS_MEAN: None,
        Signal.MISMATCH_PROB_GAP: lambda gap: 3 * gap,
        Signal.MISMATCH_K3: _root,
        Signal.MISMATCH_K1: _root,
    },
    (Watch("mismatch_rise", UP, log(1.5), log(2), limit=0.002),),
    floor=1e-5,
    robust=False,
    least=3,
)
# The mean of e^|gap| sees a few very wrong tokens that the mean gap misses.
PROB_ERROR = Gauge(
    "prob_error",
    "token probability error",
    {Signal.MULT_PROB_ERROR: lambda error: max(0.0, error - 1)},
    (Watch("prob_error_rise", UP, log(1.5), log(2), limit=0.002),),
    floor=1e-5,
    least=3,
)
CLIP_FREQUENCY = Gauge(
    "clip_frequency",
    "gradient clip frequency",
    {Signal.GRAD_CLIP_FREQUENCY: None},
    (Watch("clip_frequency", UP, 0.4),),
    levels=3,
)
RATIO_TAILS = Gauge(
    "ratio_tails",
    "share of tokens with an extreme policy ratio",
    {Signal.POLICY_TAIL_FRACTION: None},
    (Watch("ratio_tails", UP, log(5), log(3), limit=0.02),),
    floor=1e-3,
    least=12,
    leeway=log(3),
    levels=3,
)
RATIO_CLIPPING = Gauge(
    "ratio_clipping",
    "share of clipped tokens",
    {Signal.POLICY_CLIP_FRACTION: None},
    (Watch("ratio_clipping", UP, log(5), log(2.5), limit=0.05),),
    floor=1e-3,
    least=12,
    leeway=log(3),
    levels=3,
)
POLICY_KL = Gauge(
    "policy_kl",
    "policy movement per step",
    {Signal.POLICY_KL_K3: abs, Signal.POLICY_KL: abs},
    (Watch("policy_kl", UP, log(10), log(3), limit=0.05),),
    floor=1e-4,
    least=12,
    leeway=log(3),
    levels=3,
)

GAUGES = (
    GRAD_NORM,
    ENTROPY,
    LENGTH,
    TRUNCATION,
    CLIP_FREQUENCY,
    RATIO_TAILS,
    RATIO_CLIPPING,
    POLICY_KL,
    GAP,
    PROB_ERROR,
    REWARD,
    LOSS,
)

"""What the agent and the collector say to each other, and the names of the signals."""

from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, FailFast, Field, JsonValue, StrictBytes, field_serializer, model_validator

DEFAULT_PORT = 8750
INGEST_PATH = "/api/v1/ingest"
MAX_BODY_BYTES = 16 << 20
MAX_NAME_LENGTH = 200
MAX_RECORD_VALUES = 1_000_000
MAX_SERIES = 5000
MAX_STEP = 2**53
POLL_SECONDS = 0.5


class Signal(StrEnum):
    """Series with a known meaning. With d = old - sampler and u = current - old logprobs; see docs/signals.md."""

    # One value per optimizer update.
    GRAD_NORM = "grad_norm"
    GRAD_NORM_POST_CLIP = "grad_norm_post_clip"
    GRAD_CLIPPED = "grad_clipped"
    GRAD_CLIP_FREQUENCY = "grad_clip_frequency"
    UPDATE_SKIPPED = "update_skipped"
    LEARNING_RATE = "learning_rate"

    # Policy ratio r = e^u: current against old weights.
    POLICY_KL = "policy/kl"  # mean -u
    POLICY_KL_K3 = "policy/kl_k3"
    POLICY_ESS = "policy/ess"
    POLICY_CLIP_FRACTION = "policy/clip_fraction"
    POLICY_CLIP_LOW = "policy/clip_low"
    POLICY_CLIP_HIGH = "policy/clip_high"
    POLICY_BOUND_LOW = "policy/bound_low"
    POLICY_BOUND_HIGH = "policy/bound_high"
    POLICY_LOG_RATIO_MIN = "policy/log_ratio_min"
    POLICY_LOG_RATIO_MAX = "policy/log_ratio_max"
    POLICY_TAIL_FRACTION = "policy/tail_fraction"  # share of tokens with r outside [1/2, 2]

    # Mismatch e^d: trainer against sampler, on the same weights.
    MULT_PROB_ERROR = "token_mult_prob_error"
    MISMATCH_K1 = "mismatch/k1"  # mean -d
    MISMATCH_K1_REVERSE = "mismatch/k1_reverse"  # mean d * e^d
    MISMATCH_K3 = "mismatch/k3"
    MISMATCH_K3_REVERSE = "mismatch/k3_reverse"
    MISMATCH_JS = "mismatch/js"
    MISMATCH_ABS_MEAN = "mismatch/abs_mean"
    MISMATCH_ABS_MAX = "mismatch/abs_max"
    MISMATCH_RATIO_MEAN = "mismatch/ratio_mean"
    MISMATCH_PROB_GAP = "mismatch/prob_gap"
    MISMATCH_PROB_GAP_MAX = "mismatch/prob_gap_max"
    MISMATCH_PROB_CORRELATION = "mismatch/prob_correlation"
    MISMATCH_SHIFTED = "mismatch/abs_mean_shifted"  # the smaller gap of a shift by one token either way
    MISMATCH_TAIL_FRACTION = "mismatch/tail_fraction"  # share of tokens with e^d outside [1/2, 2]
    MISMATCH_PLACEHOLDERS = "mismatch/placeholder_fraction"  # sampler logprob exactly 0 where the trainer's is not near
    MISMATCH_NON_FINITE = "mismatch/non_finite_fraction"
    SAMPLER_VERSION = "sampler/version"  # the step after which the sampler's weights were taken
    SAMPLER_LAG = "sampler/lag"

    REWARD = "reward"
    REWARD_STD = "reward_std"
    ZERO_VARIANCE_GROUPS = "reward_zero_variance"
    ENTROPY = "entropy"
    RESPONSE_LENGTH = "response_length"
    TRUNCATED = "truncated_fraction"
    TOKENS = "tokens"
    LOSS = "loss"
    EVAL_SCORE = "eval/score"  # on held-out problems; higher is better
    STEP_SECONDS = "time/step"


# Families of series: the prefix, then a layer, a range or a phase.
GRAD_NORM_BY_LAYER = "grad_norm/by_layer/"
MISMATCH_BY_POSITION = "mismatch/by_position/"
MISMATCH_BY_PROBABILITY = "mismatch/by_probability/"
PHASE_SECONDS = "time/"

WORST_SEQUENCES = "worst_sequences"


class Histogram(StrEnum):
    """Histograms of raw log ratios."""

    POLICY_TOKEN = "policy/token"
    POLICY_SEQUENCE = "policy/sequence"
    MISMATCH_TOKEN = "mismatch/token"
    MISMATCH_SEQUENCE = "mismatch/sequence"


# Four bins per octave of |log ratio| from 2^-17 to 32, so a float's exponent and top two mantissa bits are its bin.
# That parts GSPO's 3e-4 from its 4e-4 and still reaches past e^±20. A bin holds its edge nearer to zero.
_MAGNITUDES = [2.0**exponent * (1 + quarter / 4) for exponent in range(-17, 5) for quarter in range(4)] + [32.0]
HISTOGRAM_EDGES = [-edge for edge in reversed(_MAGNITUDES)] + _MAGNITUDES
# Below the first edge, between each pair of edges, above the last edge, and last of all NaN.
HISTOGRAM_SIZE = len(HISTOGRAM_EDGES) + 2

Severity = Literal["warning", "critical"]
Cause = Literal[
    "optimization",
    "sampler_stale",
    "sampler_numerics",
    "logprobs_misaligned",
    "reward_source",
    "no_signal",
    "non_finite",
    "stalled",
    "unknown",
]
OnCritical = Literal["alert", "pause", "recover"]
Action = Literal["pause", "resume", "stop", "rollback"]
RemedyName = Literal["resync", "skip_data", "reseed", "scale_lr", "cap_lr"]
Health = Literal["probation", "healthy", "tainted"]
EndState = Literal["finished", "stopped", "failed"]

ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
NAME_PATTERN = r"^[^\x00-\x1f\x7f]+$"

Id = Annotated[str, Field(pattern=ID_PATTERN)]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH, pattern=NAME_PATTERN)]
Text = Annotated[str, Field(max_length=20_000, pattern=r"^[^\x00]*$")]
Step = Annotated[int, Field(ge=0, le=MAX_STEP)]
Time = Annotated[float, Field(ge=0, le=1e11)]
Counts = Annotated[list[Step], Field(min_length=HISTOGRAM_SIZE, max_length=HISTOGRAM_SIZE)]


class Wire(BaseModel):
    # Built on first use, which keeps importing the agent quick.
    model_config = ConfigDict(defer_build=True)


class Remedies(Wire):
    """What changes after a rollback's load. Only numbers: a command never carries paths or code."""

    model_config = ConfigDict(extra="forbid")

    resync: bool = Field(False, description="Send the restored weights to the sampler.")
    skip_data: int = Field(0, ge=0, le=10**9, description="Steps' worth of data to pass over.")
    reseed: int | None = Field(None, ge=0, lt=2**31, description="A new random seed.")
    scale_lr: float = Field(1.0, gt=0, le=1, description="A factor on the learning rate.")
    cap_lr: float | None = Field(None, gt=0, allow_inf_nan=False, description="The highest learning rate from now on.")

    def names(self) -> list[RemedyName]:
        return list(self.model_dump(exclude_defaults=True))  # type: ignore[arg-type]

    def describe(self) -> str:
        words = {
            "resync": "resync the sampler",
            "skip_data": f"skip {self.skip_data} steps of data",
            "reseed": "reseed",
            "scale_lr": f"scale the learning rate by {self.scale_lr:.3g}",
            "cap_lr": f"cap the learning rate at {self.cap_lr or 0:.3g}",
        }
        return ", ".join(words[name] for name in self.names()) or "no remedy"


class Origin(Wire):
    """Where an attempt branches. Every batch repeats it, so a collector can pick up an attempt at any point."""

    run_id: Id
    run_name: Name
    attempt_id: Id
    started_at: Time
    # Steps up to this one are inherited: -1 inherits none, and None all that there are.
    branch_step: int | None = Field(ge=-1, le=MAX_STEP)
    # Without a parent, the attempt continues whichever was current.
    parent_id: Id | None = None
    checkpoint_id: Id | None = None
    command_id: Id | None = None
    # The attempt that the same process had before. A trainer that has lost the run does not win it back with a new one.
    follows: Id | None = None


class SetupRecord(Wire):
    """What the trainer is, and what it can be asked to do."""

    type: Literal["setup"] = "setup"
    config: dict[str, JsonValue] = {}
    environment: dict[str, Text] = {}
    on_critical: OnCritical = "alert"
    max_rollbacks: int = Field(3, ge=0, le=1000)
    steerable: bool = False
    restorable: bool = False
    remedies: Annotated[list[RemedyName], FailFast()] = []
    total_steps: Step | None = None
    rule_overrides: dict[str, JsonValue] = {}


class StepRecord(Wire):
    """Values of one step. A series has a value per update, or just one; a step may come in several records."""

    type: Literal["step"] = "step"
    step: Step
    time: Time
    values: dict[Name, Annotated[list[float], FailFast()]]
    histograms: dict[Name, Counts] = {}
    details: dict[Name, JsonValue] = {}


class TableRecord(Wire):
    """Steps that logged the same names, a row each. A name may stand twice."""

    type: Literal["table"] = "table"
    names: Annotated[list[Name], Field(min_length=1), FailFast()]
    steps: Annotated[list[Step], FailFast()]
    times: Annotated[list[Time], FailFast()]
    # Little-endian float64, row after row.
    numbers: StrictBytes

    @model_validator(mode="after")
    def _rectangular(self) -> Self:
        if len(self.times) != len(self.steps) or len(self.numbers) != 8 * len(self.steps) * len(self.names):
            raise ValueError("a table needs a time for each step, and a number for each step and name")
        return self


class CheckpointRecord(Wire):
    """A checkpoint that every rank has committed. It holds the state after `step`."""

    type: Literal["checkpoint"] = "checkpoint"
    id: Id
    attempt_id: Id
    step: Step
    time: Time
    path: Text
    size: Step
    finite: bool
    kind: Literal["start", "periodic", "postmortem"]

    @property
    def restorable(self) -> bool:
        return self.finite and self.kind != "postmortem"


class CheckpointGoneRecord(Wire):
    type: Literal["checkpoint_gone"] = "checkpoint_gone"
    id: Id
    reason: Literal["deleted", "damaged"]


class LocalCommand(Wire):
    """A command that a person gave on the trainer's own machine, of which the collector hears afterwards."""

    action: Literal["resume", "stop"]
    actor: Name
    reason: Text
    step: Step


class CommandRecord(Wire):
    """How a command went. An applied rollback is done only once the collector sees sound steps follow it."""

    type: Literal["command"] = "command"
    id: Id
    outcome: Literal["applied", "failed"]
    detail: Text = ""
    local: LocalCommand | None = None


class StateRecord(Wire):
    type: Literal["state"] = "state"
    state: Literal["running", "paused"] | EndState
    detail: Text = ""


class NoticeRecord(Wire):
    """Something that a person should know, such as a failed save or a gap in the data."""

    type: Literal["notice"] = "notice"
    kind: Literal["gap", "checkpoint", "agent"]
    step: Step
    message: Text


Record = Annotated[
    SetupRecord
    | StepRecord
    | TableRecord
    | CheckpointRecord
    | CheckpointGoneRecord
    | CommandRecord
    | StateRecord
    | NoticeRecord,
    Field(discriminator="type"),
]


class Heartbeat(Wire):
    """Alive is not progressing: what the trainer is doing, and for how long it has finished no step."""

    idle_seconds: Time
    phase: Name | None = None
    stack: Text | None = None


class Batch(Wire):
    """Consecutive records of one attempt. They are numbered from `first`, which makes a resend harmless."""

    origin: Origin
    first: Step
    records: Annotated[list[Record], FailFast()]
    # False for a spool that its trainer left behind: it is stored, but gets no commands.
    live: bool = True
    # False while more waits in the spool. The collector acts only on a run's present.
    caught_up: bool = True
    # The sender has failed to get through before, so this attempt may have begun long ago.
    delayed: bool = False
    heartbeat: Heartbeat | None = None


class Order(Wire):
    """A command, as the trainer gets it."""

    id: Id
    attempt_id: Id
    action: Action
    reason: str
    checkpoint_id: Id | None = None
    remedies: Remedies = Field(default_factory=Remedies)
    # A rule or an alert asked for it, not a person.
    automatic: bool = False

    @field_serializer("remedies")
    def _only_those_in_use(self, remedies: Remedies) -> dict[str, JsonValue]:
        # An agent refuses a remedy that it does not know, and it may be older than its collector.
        return remedies.model_dump(exclude_defaults=True)


class Verdict(Wire):
    health: Health
    # Retention deletes a checkpoint only when this is False.
    keep: bool


class Reply(Wire):
    orders: list[Order] = []
    verdicts: dict[str, Verdict] = {}
    # One line for each open incident, by a key that changes when it escalates.
    alerts: dict[str, str] = {}
    # Another trainer has taken the run over.
    fenced: bool = False
    # Records before this batch are missing.
    gap: bool = False
    # When to ask again if there is nothing to send.
    poll_seconds: float = POLL_SECONDS

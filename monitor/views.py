"""What the REST API and the dashboard are given, and what they ask with."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, WithJsonSchema, field_validator

from monitor.ingest.recent import POINT
from monitor.rules import Evidence
from trainer_agent.protocol import (
    NAME_PATTERN,
    Action,
    Cause,
    Health,
    Id,
    Name,
    OnCritical,
    Remedies,
    RemedyName,
    Severity,
    Step,
)

RunState = Literal["running", "paused", "lost", "finished", "stopped", "failed"]
Role = Literal["trainer", "viewer", "operator"]
Reason = Annotated[str, Field(max_length=500, pattern=f"{NAME_PATTERN}|^$")]
Number = Annotated[
    float, WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "string", "enum": ["NaN", "Infinity", "-Infinity"]}]})
]
# Told apart by their form, so that an error speaks only of the one that was meant.
AskedRemedies = Annotated[
    Annotated[Remedies, Tag("amounts")] | Annotated[list[RemedyName], Tag("names")],
    Discriminator(lambda asked: "amounts" if isinstance(asked, dict | Remedies) else "names"),
]


class View(BaseModel):
    """Times are seconds since 1970. In JSON, non-finite numbers are "NaN", "Infinity" and "-Infinity"."""

    model_config = ConfigDict(from_attributes=True, ser_json_inf_nan="strings")


class Problem(View):
    detail: str = Field(description="Why, for a person.")


class RunSummary(View):
    id: str
    name: str
    state: RunState = Field(description="`lost` is a run that has not ended and is no longer heard from.")
    state_detail: str
    step: int
    total_steps: int | None
    phase: str | None
    severity: Severity | None = Field(description="Of the worst open incident.")
    headline: str
    created_at: float
    seen_at: float
    stepped_at: float | None
    revision: int = Field(description="Goes up whenever the run changes.")
    recent: dict[str, list[tuple[int, Number]]] = Field(description="The last steps and values of the main signals.")

    @field_validator("recent", mode="before")
    @classmethod
    def _unpack(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return {name: POINT.iter_unpack(each) if isinstance(each, bytes) else each for name, each in stored.items()}


class RunList(View):
    runs: list[RunSummary]
    total: int
    next_offset: int | None


class AttemptView(View):
    id: str
    number: int
    parent_id: str | None
    branch_step: int
    checkpoint_id: str | None
    command_id: str | None
    started_at: float
    step: int
    config: dict[str, Any]
    environment: dict[str, str]


class RunDetail(RunSummary):
    attempt: int
    attempts: list[AttemptView]
    on_critical: OnCritical
    steerable: bool
    restorable: bool
    remedies: list[RemedyName]
    max_rollbacks: int
    automatic_rollbacks: int
    silences: dict[str, float]
    series: list[str]
    histograms: list[str]


class IncidentView(View):
    id: int
    attempt: int
    rule: str
    severity: Severity
    cause: Cause
    status: Literal["open", "resolved", "abandoned"]
    title: str
    onset_step: int
    opened_step: int
    step: int = Field(description="When it opened or last escalated.")
    resolved_step: int | None
    opened_at: float
    explanation: str
    advice: str
    mendable: bool | None
    evidence: list[Evidence]
    stack: str | None
    runbook: str
    outcome: str = Field(description="What Steadyrun did about it.")
    acknowledged_by: str | None
    dismissed: bool
    silenced: bool


class CheckpointView(View):
    id: str
    attempt: int | None
    step: int
    time: float
    path: str
    size: int
    kind: Literal["start", "periodic", "postmortem"]
    finite: bool
    health: Health
    on_lineage: bool
    pinned: bool
    kept_because: str
    available: bool = Field(description="On disk, and not released for deletion.")
    gone: Literal["deleted", "damaged"] | None


class CommandView(View):
    id: str
    action: Action
    state: Literal["pending", "delivered", "done", "failed"]
    attempt: int
    actor: str
    reason: str
    detail: str
    incident_id: int | None
    checkpoint_id: str | None
    remedies: Remedies
    from_step: int
    to_step: int | None
    created_at: float
    delivered_at: float | None
    finished_at: float | None


class EventView(View):
    id: int
    time: float
    step: int
    kind: str
    message: str
    actor: str | None
    incident_id: int | None


class SeriesView(View):
    """A step repeats when it holds several updates."""

    steps: list[int]
    values: list[Number]


class HistogramView(View):
    """`counts[i]` covers the steps after `steps[i - 1]` up to `steps[i]`.

    It has a bin below the first edge, one between each pair, one above the last, and finally one for NaN.
    """

    name: str
    steps: list[int]
    counts: list[list[int]]


class DetailView(View):
    step: int
    value: Any


class RollbackPlan(View):
    checkpoint: CheckpointView
    attempt: int
    from_step: int
    steps_lost: int
    remedies: Remedies


class IncidentList(View):
    incidents: list[IncidentView]


class CheckpointList(View):
    checkpoints: list[CheckpointView]


class CommandList(View):
    commands: list[CommandView]


class EventList(View):
    events: list[EventView]


class HistogramList(View):
    edges: list[float] = Field(description="Of the bins, as log ratios.")
    histograms: list[HistogramView]


class DetailList(View):
    details: list[DetailView]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid")


class CommandRequest(Request):
    reason: Reason = ""
    attempt: Step | None = Field(None, description="Refuse the command if the run is no longer in this attempt.")
    idempotency_key: Name | None = Field(None, description="A repeat with the same key returns the first command.")


class RollbackRequest(CommandRequest):
    checkpoint_id: Id | None = Field(None, description="By default, the last healthy one before any open incident.")
    remedies: AskedRemedies | None = Field(
        None, description="Names, or amounts. By default, those for the open critical incident's cause, if any."
    )
    force: bool = Field(False, description="Allow a tainted checkpoint.")


class SilenceRequest(Request):
    rule: Name = Field("*", description="A rule's name, or * for all.")
    seconds: float = Field(ge=0, le=366 * 86400, description="0 ends the silence.")

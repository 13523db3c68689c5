"""What goes into the rule engine and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from trainer_agent.protocol import Cause, Heartbeat, OnCritical, Severity


@dataclass(slots=True)
class Sample:
    """Values of one step under the names they were logged with, or a heartbeat after that step.

    Steps never decrease, but one step may arrive as several samples. A heartbeat that raises no event leaves the
    engine as it was, so only the values need to be stored for a replay.
    """

    step: int
    values: Mapping[str, Sequence[float]] = field(default_factory=dict)
    # Seconds on the trainer's clock, where known.
    time: float | None = None
    heartbeat: Heartbeat | None = None
    # The heartbeat is the collector's own: the trainer has not been heard from for `idle_seconds`.
    silent: bool = False


class Evidence(BaseModel):
    """One symptom. Non-finite numbers are None."""

    rule: str
    series: str
    onset_step: int
    step: int
    baseline: float | None
    value: float | None
    text: str


class Incident(BaseModel):
    # Unique along a lineage and the same on every replay.
    key: str
    rule: str
    severity: Severity
    cause: Cause
    # The first step that looks affected. A checkpoint of this step or later may hold the damage.
    onset_step: int
    opened_step: int
    # When it opened or last escalated.
    step: int
    resolved_step: int | None = None
    # One line of plain words.
    title: str
    # What moved first, by how much against what baseline, and why that points to the cause.
    explanation: str = ""
    # What to do about it, and which setting to change.
    advice: str = ""
    # Whether a rollback can mend it; None when that is not known.
    mendable: bool | None = None
    # In order of onset.
    evidence: list[Evidence] = []
    stack: str | None = None
    # Set by a user's rule, in place of the run's `on_critical`.
    action: OnCritical | None = None


@dataclass(frozen=True, slots=True)
class Event:
    kind: Literal["opened", "escalated", "updated", "resolved"]
    incident: Incident

"""The schema. Any change needs a migration under alembic/versions."""

from typing import Any, Literal

import msgpack
from sqlalchemy import BigInteger, Double, ForeignKey, Index, Integer, LargeBinary, String, Text, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from sqlalchemy.types import TypeDecorator

from trainer_agent.protocol import Action, Cause, Health, OnCritical, Severity

# Ends the actor's name in commands that come from an alert.
BY_ALERT = " (alert)"

Level = Literal["success", "warning", "failure"]


class Packed(TypeDecorator[Any]):
    """MessagePack, since JSON columns refuse NaN. Assign a new value; changes in place are not seen."""

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Any) -> bytes | None:
        return None if value is None else msgpack.packb(value)

    def process_result_value(self, value: bytes | None, dialect: Any) -> Any:
        return None if value is None else msgpack.unpackb(value)


class Base(DeclarativeBase):
    type_annotation_map = {int: BigInteger, float: Double, str: Text, dict[str, Any]: Packed, list[str]: Packed}


def _owner(table: str, **options: Any) -> Any:
    return mapped_column(ForeignKey(f"{table}.id", ondelete="CASCADE"), **options)


def _serial() -> Any:
    # SQLite numbers rows only for a key of exactly this type.
    return mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)


class Run(Base):
    __tablename__ = "runs"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    state: Mapped[str] = mapped_column(default="running")
    state_detail: Mapped[str] = mapped_column(default="")
    attempt_id: Mapped[str | None]
    step: Mapped[int] = mapped_column(default=0)
    total_steps: Mapped[int | None]
    phase: Mapped[str | None]
    # Whether a trainer is sending, as against an upload or an import.
    live: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[float]
    seen_at: Mapped[float] = mapped_column(index=True)
    stepped_at: Mapped[float | None]
    # Goes up whenever something that a page shows has changed.
    revision: Mapped[int] = mapped_column(default=0)
    # The worst open incident.
    severity: Mapped[Severity | None] = mapped_column(Text)
    headline: Mapped[str] = mapped_column(default="")
    on_critical: Mapped[OnCritical] = mapped_column(Text, default="alert")
    max_rollbacks: Mapped[int] = mapped_column(default=0)
    steerable: Mapped[bool] = mapped_column(default=False)
    restorable: Mapped[bool] = mapped_column(default=False)
    remedies: Mapped[list[str]] = mapped_column(default=list)
    rule_overrides: Mapped[dict[str, Any]] = mapped_column(default=dict)
    # Rule name to the time until which its incidents neither act nor notify.
    silences: Mapped[dict[str, Any]] = mapped_column(default=dict)
    # Signal name to its last few values, for lists that must not read every run's series.
    recent: Mapped[dict[str, Any]] = mapped_column(default=dict)
    # What /metrics shows of the signals; see `monitor.alerts.tally`.
    tally: Mapped[dict[str, Any]] = mapped_column(default=dict)


class Attempt(Base):
    __tablename__ = "attempts"

    id: Mapped[str] = mapped_column(primary_key=True)
    run_id: Mapped[str] = _owner("runs", index=True)
    number: Mapped[int]
    # No foreign key: the parent's records may arrive later, or never.
    parent_id: Mapped[str | None]
    branch_step: Mapped[int]
    checkpoint_id: Mapped[str | None]
    command_id: Mapped[str | None]
    started_at: Mapped[float]
    # The furthest step that the rules have seen.
    step: Mapped[int]
    # The number of the next record expected. It moves in the same transaction as the data: exactly once.
    received: Mapped[int] = mapped_column(default=0)
    # Step records stored, and how many of those are packed into blocks.
    samples: Mapped[int] = mapped_column(default=0)
    packed: Mapped[int] = mapped_column(default=0)
    tail_bytes: Mapped[int] = mapped_column(default=0)
    blocks: Mapped[int] = mapped_column(default=0)
    config: Mapped[dict[str, Any]] = mapped_column(default=dict, deferred=True)
    environment: Mapped[dict[str, Any]] = mapped_column(default=dict, deferred=True)


class Tail(Base):
    """Step records as they came, until there are enough for a block."""

    __tablename__ = "tails"

    attempt_id: Mapped[str] = _owner("attempts", primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    first_step: Mapped[int]
    last_step: Mapped[int]
    data: Mapped[bytes]


class Block(Base):
    """A stretch of step records. Their values are in `columns`."""

    __tablename__ = "blocks"

    attempt_id: Mapped[str] = _owner("attempts", primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    # The attempt's furthest step at the end of the block.
    step: Mapped[int]
    # Each record's step and time.
    data: Mapped[bytes]
    # The rule engine's state at the end of the block. Only a shortcut: a replay gives the same.
    engine: Mapped[bytes]


class Series(Base):
    __tablename__ = "series"
    __table_args__ = (UniqueConstraint("run_id", "kind", "name"),)

    id: Mapped[int] = _serial()
    run_id: Mapped[str] = _owner("runs")
    # The field of a step record: values, histograms or details.
    kind: Mapped[str]
    name: Mapped[str]


class Column(Base):
    """One series over one block."""

    __tablename__ = "columns"
    __table_args__ = (Index("ix_columns_block", "attempt_id", "block"),)

    series_id: Mapped[int] = _owner("series", primary_key=True)
    attempt_id: Mapped[str] = _owner("attempts", primary_key=True)
    block: Mapped[int] = mapped_column(primary_key=True)
    first_step: Mapped[int]
    last_step: Mapped[int]
    # The extremes of a few equal parts, which is all that a chart of many blocks needs.
    summary: Mapped[bytes]
    data: Mapped[bytes]


class Incident(Base):
    __tablename__ = "incidents"
    __table_args__ = (UniqueConstraint("attempt_id", "key"),)

    id: Mapped[int] = _serial()
    run_id: Mapped[str] = _owner("runs", index=True)
    attempt_id: Mapped[str] = _owner("attempts")
    key: Mapped[str]
    rule: Mapped[str]
    severity: Mapped[Severity] = mapped_column(Text)
    cause: Mapped[Cause] = mapped_column(Text)
    title: Mapped[str]
    onset_step: Mapped[int]
    step: Mapped[int]
    resolved_step: Mapped[int | None]
    # open, resolved, or abandoned together with its attempt.
    status: Mapped[str] = mapped_column(default="open")
    opened_at: Mapped[float]
    # Whether the policy has had its say, and what came of it.
    handled: Mapped[bool] = mapped_column(default=False)
    outcome: Mapped[str] = mapped_column(default="")
    acknowledged_by: Mapped[str | None]
    # A person called it a false alarm, so it taints no checkpoint.
    dismissed: Mapped[bool] = mapped_column(default=False)
    # The whole `rules.Incident`.
    body: Mapped[dict[str, Any]] = mapped_column(deferred=True)


class Checkpoint(Base):
    __tablename__ = "checkpoints"
    __table_args__ = (Index("ix_checkpoints_present", "run_id", "gone"),)

    run_id: Mapped[str] = _owner("runs", primary_key=True)
    id: Mapped[str] = mapped_column(primary_key=True)
    attempt_id: Mapped[str]
    step: Mapped[int]
    time: Mapped[float]
    path: Mapped[str]
    size: Mapped[int]
    finite: Mapped[bool]
    kind: Mapped[str]
    health: Mapped[Health] = mapped_column(Text, default="probation")
    # Once False it stays so, since the trainer may already be deleting the folder.
    keep: Mapped[bool] = mapped_column(default=True)
    kept_because: Mapped[str] = mapped_column(default="")
    pinned: Mapped[bool] = mapped_column(default=False)
    # deleted or damaged.
    gone: Mapped[str | None]


class Command(Base):
    __tablename__ = "commands"
    __table_args__ = (UniqueConstraint("run_id", "idempotency_key"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    run_id: Mapped[str] = _owner("runs")
    attempt_id: Mapped[str]
    number: Mapped[int]
    idempotency_key: Mapped[str | None]
    action: Mapped[Action] = mapped_column(Text)
    # pending, delivered, done or failed.
    state: Mapped[str] = mapped_column(default="pending")
    # A rollback that has loaded, and waits for sound steps.
    applied: Mapped[bool] = mapped_column(default=False)
    actor: Mapped[str]
    reason: Mapped[str]
    detail: Mapped[str] = mapped_column(default="")
    # Set when the policy issued it.
    incident_id: Mapped[int | None]
    cause: Mapped[Cause | None] = mapped_column(Text)
    checkpoint_id: Mapped[str | None]
    remedies: Mapped[dict[str, Any]] = mapped_column(default=dict)
    from_step: Mapped[int]
    to_step: Mapped[int | None]
    created_at: Mapped[float]
    delivered_at: Mapped[float | None]
    finished_at: Mapped[float | None]

    @property
    def spends_budget(self) -> bool:
        """Whether it is a rollback that happened, and that a rule or an alert asked for."""
        return self.applied and (self.incident_id is not None or (self.actor or "").endswith(BY_ALERT))


class Event(Base):
    """The audit trail: what happened to a run, and who did it."""

    __tablename__ = "events"

    id: Mapped[int] = _serial()
    run_id: Mapped[str] = _owner("runs", index=True)
    time: Mapped[float]
    step: Mapped[int]
    # attempt, state, command, checkpoint, gap, agent, rules, or incident_{opened,escalated,resolved,noted}.
    kind: Mapped[str]
    message: Mapped[str]
    actor: Mapped[str | None]
    incident_id: Mapped[int | None]
    # How grave it is as news. None for what nobody need be told.
    level: Mapped[Level | None] = mapped_column(Text)
    # Whether it has been considered for notifications. A cursor would miss ids that commit out of order.
    announced: Mapped[bool] = mapped_column(default=False, index=True)


class Target(Base):
    """Somewhere that notifications go. Its URL is a secret and is not stored."""

    __tablename__ = "targets"

    # A hash of the URL.
    id: Mapped[str] = mapped_column(primary_key=True)
    # It is told nothing from before this time.
    since: Mapped[float]


class Notification(Base):
    """One event on its way to one target."""

    __tablename__ = "notifications"
    __table_args__ = (Index("ix_notifications_queue", "target_id", "state"),)

    event_id: Mapped[int] = _owner("events", primary_key=True)
    target_id: Mapped[str] = _owner("targets", primary_key=True)
    # waiting, sending, sent, dropped or failed.
    state: Mapped[str] = mapped_column(default="waiting")
    # When to send it. While sending, when another collector may take over; once sent, when that was.
    due_at: Mapped[float]
    tries: Mapped[int] = mapped_column(default=0)


class Token(Base):
    __tablename__ = "tokens"

    name: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(String(64), unique=True)
    role: Mapped[str]
    created_at: Mapped[float]

"""Alerts from Alertmanager and Grafana, as commands. Both send the same JSON."""

import hashlib
import json
import re
import time
from typing import Literal, get_args

from pydantic import AwareDatetime, BaseModel, Field, ValidationError
from sqlalchemy import func, select

from monitor import views
from monitor.collector import Collector
from monitor.control import policy
from monitor.errors import Conflict, Invalid, Refused
from monitor.situation import Situation
from monitor.store.runs import find_run
from monitor.store.tables import BY_ALERT, Event
from trainer_agent.protocol import ID_PATTERN, RemedyName

Action = Literal["pause", "rollback"]

KEY_PREFIX = "alert:"


class Alert(BaseModel):
    status: Literal["firing", "resolved"]
    labels: dict[str, str] = Field(description="`run_id` names the run. `attempt` and `remedies` are optional.")
    annotations: dict[str, str] = {}
    starts_at: AwareDatetime = Field(alias="startsAt")


class Alerts(BaseModel):
    alerts: list[Alert] = Field(max_length=1000)


class Outcome(BaseModel):
    result: Literal["issued", "repeated", "ignored"]
    detail: str = ""
    command: views.CommandView | None = None


class Outcomes(BaseModel):
    outcomes: list[Outcome] = Field(description="One for each alert, in order.")


def act(collector: Collector, action: Action, alert: Alert, operator: str) -> Outcome:
    """An alert that must not act is no error: its sender would only try again."""
    if alert.status != "firing":
        return Outcome(result="ignored", detail="The alert is resolved.")
    if "run_id" not in alert.labels:
        return Outcome(result="ignored", detail="The alert has no run_id label.")
    if not re.fullmatch(ID_PATTERN, run_id := alert.labels["run_id"]):
        return Outcome(result="ignored", detail=f"There is no run {run_id!a:.80}.")
    # Grafana also fires a rule whose query has failed or come back empty. That says nothing about the run.
    blind = alert.labels.get("alertname") in ("DatasourceNoData", "DatasourceError")
    if blind or alert.annotations.get("grafana_state_reason", "").replace(" ", "").startswith(("NoData", "Error")):
        return Outcome(result="ignored", detail="The alert is about missing data.")
    try:
        return _act(collector, action, alert, operator + BY_ALERT)
    except Refused as refusal:
        return Outcome(result="ignored", detail=str(refusal))


def _act(collector: Collector, action: Action, alert: Alert, actor: str) -> Outcome:
    run_id, key = alert.labels["run_id"], _key(action, alert)
    with collector.database.read() as db:
        situation = Situation(db, find_run(db, run_id))
        if same := next((each for each in situation.commands if each.idempotency_key == key), None):
            return Outcome(result="repeated", detail=f"This alert has already led to command {same.id}.")
        attempt = situation.line[-1].attempt.number
        _check(situation, alert, attempt)
        name = "".join(filter(str.isprintable, alert.labels.get("alertname", "")))[:100]
        reason = f"The alert {name or '(unnamed)'} fired."
        request = views.CommandRequest(reason=reason, attempt=attempt, idempotency_key=key)
        if action == "rollback":
            try:
                request = _rollback(collector, situation, alert, request)
            except (Conflict, Invalid) as refusal:
                # As with the collector's own recoveries: if it cannot go back, the run waits for a person.
                action, request.reason = "pause", f"{request.reason} {refusal}"[:500]
    return Outcome(result="issued", command=collector.controls.command(run_id, action, request, actor))


def _check(situation: Situation, alert: Alert, attempt: int) -> None:
    run = situation.run
    # By the collector's clock. A trainer's own may be anything.
    began = situation.db.scalar(select(func.max(Event.time)).where(Event.run_id == run.id, Event.kind == "attempt"))
    if alert.starts_at.timestamp() < (began or 0) or alert.labels.get("attempt", str(attempt)) != str(attempt):
        raise Conflict(f"The alert is from before the run's current attempt, number {attempt}.")
    if any(run.silences.get(rule, 0) > time.time() for rule in ("*", alert.labels.get("rule", "*"))):
        raise Conflict("The run is silenced.")
    # A rollback would set a paused run going again.
    if run.state != "running":
        raise Conflict(f"The run is {run.state}.")
    if any(not each.applied for each in situation.open_commands):
        raise Conflict("Another command is under way.")
    resumed = [each.created_at for each in situation.commands if each.action == "resume" and each.state == "done"]
    if alert.starts_at.timestamp() < max(resumed, default=0):
        raise Conflict("A person has resumed the run since the alert began.")


def _rollback(
    collector: Collector, situation: Situation, alert: Alert, request: views.CommandRequest
) -> views.RollbackRequest:
    run = situation.run
    if sum(each.spends_budget for each in situation.commands) >= run.max_rollbacks:
        raise Conflict(f"The budget of {run.max_rollbacks} automatic rollbacks is spent.")
    remedies: list[str] | None = alert.labels.get("remedies", "").replace(",", " ").split() or None
    if remedies is None and not any(each.severity == "critical" for each in situation.open_incidents):
        remedies = [name for name in policy.REMEDIES["unknown"] if name in run.remedies]
    try:
        rollback = views.RollbackRequest.model_validate(dict(request) | {"remedies": remedies})
    except ValidationError:
        raise Invalid(f"Its remedies label may name only {', '.join(get_args(RemedyName))}.") from None
    if not collector.controls.plan_rollback(run.id, rollback).remedies.names():
        raise Conflict("A rollback would replay the failure: no remedy fits.")
    return rollback


def _key(action: Action, alert: Alert) -> str:
    """The same for every repeat of one firing, through whichever Alertmanager."""
    identity = json.dumps([action, sorted(alert.labels.items()), int(alert.starts_at.timestamp())])
    return KEY_PREFIX + hashlib.sha256(identity.encode()).hexdigest()[:32]

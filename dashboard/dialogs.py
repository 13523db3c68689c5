"""Confirmations. The confirming button carries exactly what its dialog shows."""

import secrets
from typing import Any

import dash_mantine_components as dmc
from dash import dcc, html

from dashboard.parts import button, facts, health_badge
from dashboard.words import count, sentence
from monitor import views
from monitor.collector import Collector
from monitor.errors import Refused
from trainer_agent.protocol import RemedyName

REMEDY_LABELS = {
    "resync": "Resync the sampler",
    "skip_data": "Skip the data",
    "reseed": "Reseed",
    "scale_lr": "Lower the learning rate",
    "cap_lr": "Cap the learning rate at its last safe value",
}


def rollback_dialog() -> html.Div:
    form = [
        dmc.Select(id="rollback-checkpoint", label="Checkpoint", data=[], allowDeselect=False),
        dmc.CheckboxGroup(id="rollback-remedies", label="Remedies", value=[], children=[]),
        html.Div(id="rollback-plan"),
    ]
    modal = dmc.Modal(dmc.Stack(form), id="rollback", centered=True, size=520, keepMounted=True)
    return html.Div([modal, dcc.Store(id="rollback-run")])


def stop_dialog() -> dmc.Modal:
    return dmc.Modal(id="stop", centered=True)


def restorable(checkpoint: views.CheckpointView) -> bool:
    return checkpoint.available and checkpoint.finite and checkpoint.kind != "postmortem"


def open_rollback(collector: Collector, run_id: str, checkpoint_id: str | None) -> dict[str, dict[str, Any]]:
    """It opens on the collector's own choice of checkpoint and remedies, where there is one."""
    run = collector.queries.outline(run_id)
    checkpoints = filter(restorable, collector.queries.checkpoints(run_id, deleted=False))
    options = [{"value": each.id, "label": _describe(each)} for each in sorted(checkpoints, key=lambda c: -c.step)]
    try:
        plan = collector.controls.plan_rollback(run_id, _trial(checkpoint_id, None))
        checkpoint_id, remedies = plan.checkpoint.id, plan.remedies.names()
    except Refused:
        remedies = []
    boxes = [dmc.Checkbox(label=REMEDY_LABELS[name], value=name) for name in run.remedies]
    offered = dmc.SimpleGrid(boxes or "The trainer offers none.", cols=2, mt=6, verticalSpacing="xs")
    return {
        "rollback": {"opened": True, "title": f"Roll back {run.name}"},
        "rollback-checkpoint": {"data": options, "value": checkpoint_id},
        "rollback-remedies": {"children": offered, "value": remedies},
        "rollback-plan": {"children": None},
        # New at each opening, so that the plan is made afresh.
        "rollback-run": {"data": {"id": run_id, "opening": secrets.token_hex(4)}},
    }


def rollback_plan(collector: Collector, run_id: str, checkpoint_id: str | None, remedies: list[RemedyName]) -> Any:
    try:
        plan = collector.controls.plan_rollback(run_id, _trial(checkpoint_id, remedies))
    except Refused as error:
        return dmc.Alert(str(error), color="red")
    target = plan.checkpoint
    request = views.RollbackRequest(
        checkpoint_id=target.id,
        remedies=plan.remedies,
        attempt=plan.attempt,
        force=target.health == "tainted",
        idempotency_key=secrets.token_hex(8),
    )
    cautions = {
        "This checkpoint was saved after a critical incident began, so it may hold the damage.": request.force,
        "Too few clean steps have followed this checkpoint to prove it healthy.": target.health == "probation",
        "With no remedy, the run may replay the same failure.": not plan.remedies.names(),
    }
    summary = {
        "Target": [f"Step {target.step:,} ", health_badge(target.health)],
        "Steps lost": f"{count(plan.steps_lost, 'step')}, counted from step {plan.from_step:,}",
        "Remedies": sentence(plan.remedies.describe()),
        "History": f"Attempt {plan.attempt} stays on the charts as a faded branch.",
    }
    text = f"Roll back to step {target.step:,}{' anyway' if request.force else ''}"
    confirm = button(text, "rollback", run_id, request=request.model_dump(), look="danger")
    alerts = [dmc.Alert(caution, color="yellow", p="xs") for caution, applies in cautions.items() if applies]
    return dmc.Stack([facts(summary), *alerts, _footer(confirm)], gap="sm")


def open_stop(run: views.RunDetail) -> dict[str, dict[str, Any]]:
    text = "The trainer leaves its loop at the next step boundary. A stopped run cannot be resumed from here."
    confirm = button("Stop the run", "stop", run.id, request={"attempt": run.attempt}, look="danger")
    body = dmc.Stack([dmc.Text(text, size="sm"), _footer(confirm)])
    return {"stop": {"opened": True, "title": f"Stop {run.name}?", "children": body}}


def _trial(checkpoint_id: str | None, remedies: list[RemedyName] | None) -> views.RollbackRequest:
    """Forced, so that a tainted checkpoint gets a plan with a caution."""
    return views.RollbackRequest.model_validate({"checkpoint_id": checkpoint_id, "remedies": remedies, "force": True})


def _footer(confirm: dmc.Button) -> dmc.Group:
    closes: dict[str, Any] = {"data-close": "dialogs"}
    return dmc.Group([dmc.Button("Cancel", variant="default", **closes), confirm], justify="flex-end", gap="xs")


def _describe(checkpoint: views.CheckpointView) -> str:
    branch = "" if checkpoint.on_lineage else f" · abandoned attempt {checkpoint.attempt}"
    return f"Step {checkpoint.step:,} · {checkpoint.health}{branch}"

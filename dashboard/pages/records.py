"""The run page's tables: incidents, checkpoints, the audit trail and the config."""

from typing import Any

from dash import html

from dashboard.dialogs import restorable
from dashboard.page import Visit
from dashboard.parts import (
    badge,
    button,
    clock,
    empty,
    health_badge,
    link_button,
    muted,
    offset,
    pager,
    search_box,
    table,
)
from dashboard.story import Story, flatten
from dashboard.verdict import incident_link
from dashboard.words import sentence, size
from monitor import views

PER_PAGE = 50
SETTINGS_PER_PAGE = 200


def incident_status(incident: views.IncidentView) -> str:
    if incident.dismissed:
        return "False alarm"
    return "Left behind" if incident.status == "abandoned" else incident.status.capitalize()


def incidents(visit: Visit, story: Story) -> dict[str, Any]:
    if not story.incidents:
        return {"body": empty("No incidents", muted("The rules have found nothing wrong with this run."))}
    ordered = sorted(story.incidents, key=lambda each: (each.status != "open", -each.id))
    rows = [
        [
            badge(each.severity.capitalize()),
            [incident_link(visit.address, story.run.id, each), muted(each.outcome)],
            incident_status(each),
            f"{each.onset_step:,}",
            f"{each.step:,}",
            each.attempt,
            clock(each.opened_at),
        ]
        for each in ordered[offset(visit.address, PER_PAGE) :][:PER_PAGE]
    ]
    header = ["Severity", "Incident", "Status", "Onset", "Detected", "Attempt", "Opened"]
    return {"body": table(header, rows, "records"), "rest": pager(visit.address, PER_PAGE, len(rows), len(ordered))}


def checkpoints(visit: Visit, story: Story) -> dict[str, Any]:
    if not story.checkpoints:
        how = ["Call ", html.Code("agent.checkpoints(...)"), " in the trainer to make rollbacks possible."]
        return {"body": empty("No checkpoints", None if story.run.restorable else muted(*how))}
    rows = [
        [
            html.B(f"{each.step:,}"),
            badge(each.gone.capitalize(), "critical") if each.gone else health_badge(each.health),
            [sentence(each.kept_because if each.available else "no longer kept"), muted(each.path)],
            f"{each.attempt or '?'}{'' if each.on_lineage else ', abandoned'}",
            size(each.size),
            clock(each.time),
            html.Div(_checkpoint_buttons(visit, story, each), className="row-buttons"),
        ]
        for each in story.checkpoints[::-1][offset(visit.address, PER_PAGE) :][:PER_PAGE]
    ]
    header = ["Step", "Health", "Why it is kept", "Attempt", "Size", "Saved", ""]
    return {
        "body": table(header, rows, "records"),
        "rest": pager(visit.address, PER_PAGE, len(rows), len(story.checkpoints)),
    }


def _checkpoint_buttons(visit: Visit, story: Story, checkpoint: views.CheckpointView) -> list[Any]:
    if not (visit.operator and checkpoint.available):
        return []
    pin = "unpin" if checkpoint.pinned else "pin"
    found = [button(pin.capitalize(), pin, story.run.id, look="small", checkpoint=checkpoint.id)]
    if story.steerable and restorable(checkpoint):
        found.append(button("Roll back here", "ask_rollback", story.run.id, look="small", checkpoint=checkpoint.id))
    return found


def audit(visit: Visit, story: Story) -> dict[str, Any]:
    address, run_id = visit.address, story.run.id
    events = visit.queries.events(run_id, PER_PAGE + 1, offset(address, PER_PAGE))

    def message(event: views.EventView) -> Any:
        link = address.to(f"runs/{run_id}/incidents/{event.incident_id}")
        return html.A(event.message, href=link, className="plain") if event.incident_id else event.message

    rows = [
        [clock(each.time), f"{max(0, each.step):,}", each.kind.replace("_", " "), each.actor or "", message(each)]
        for each in events[:PER_PAGE]
    ]
    return {
        "tools": link_button("Audit CSV", address.to(f"runs/{run_id}/audit.csv"), "download", download=True),
        "body": table(["Time", "Step", "Kind", "Who", "What"], rows, "records"),
        "rest": pager(address, PER_PAGE, len(rows), more=len(events) > PER_PAGE),
    }


def config(visit: Visit, story: Story) -> dict[str, Any]:
    address, run = visit.address, story.run
    attempt, wanted = visit.queries.attempt(run.id, address.number("attempt")), address.text("q").lower()

    def matching(items: dict[str, str]) -> list[tuple[str, str]]:
        return [(key, value) for key, value in items.items() if wanted in f"{key} {value}".lower()]

    settings = matching(flatten(attempt.config))
    shown = settings[offset(address, SETTINGS_PER_PAGE) :][:SETTINGS_PER_PAGE]
    own = {"run id": run.id, "on_critical": run.on_critical, "remedies": ", ".join(run.remedies) or "none"}
    tables = [
        table(["Setting", "Value"], shown, "settings") if shown else empty("No settings to show"),
        table(["Environment", "Value"], matching(own | attempt.environment)[:SETTINGS_PER_PAGE], "settings"),
    ]
    return {
        "search": search_box(address, "Filter the settings"),
        "body": html.Div(tables, className="columns"),
        "rest": pager(address, SETTINGS_PER_PAGE, len(shown), len(settings)),
    }

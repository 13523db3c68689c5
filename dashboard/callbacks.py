"""Dash callbacks. Every button writes to one store, so that one place checks the role and names the actor."""

import logging
from typing import Any

from dash import ALL, ClientsideFunction, Dash, Input, Output, set_props
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool

from dashboard import dialogs
from dashboard.access import operator_name
from monitor import views
from monitor.collector import Collector
from monitor.errors import Invalid, Refused
from trainer_agent.protocol import Id, RemedyName

logger = logging.getLogger("steadyrun")

type Props = dict[str, dict[str, Any]]


class Click(BaseModel):
    """What a button carries; see `parts.button`."""

    do: str
    run: Id
    request: dict[str, Any] = {}
    checkpoint: Id | None = None
    incident: int = 0


def register(ui: Dash, collector: Collector) -> None:
    ui.clientside_callback(
        ClientsideFunction("steadyrun", "setParameter"), Input({"parameter": ALL}, "value"), prevent_initial_call=True
    )

    # Dash would run a plain function on the event loop.
    @ui.callback(Input("action", "data"), prevent_initial_call=True)
    async def clicked(click: object) -> None:
        for component, props in (await run_in_threadpool(answer, collector, click)).items():
            set_props(component, props)

    @ui.callback(
        Output("rollback-plan", "children"),
        Input("rollback-run", "data"),
        Input("rollback-checkpoint", "value"),
        Input("rollback-remedies", "value"),
        running=[(Output("rollback-plan", "className"), "outdated", "")],
        prevent_initial_call=True,
    )
    async def replanned(run: dict[str, str], checkpoint: str | None, remedies: list[RemedyName]) -> Any:
        return await run_in_threadpool(dialogs.rollback_plan, collector, run["id"], checkpoint, remedies)


def answer(collector: Collector, click: object) -> Props:
    """Carry out a click, and say what changes on the screen."""
    try:
        return _carry_out(collector, Click.model_validate(click), operator_name(collector.tokens))
    except Refused as error:
        return _notice(str(error), "red")
    except ValidationError:
        return _notice("That request is not valid. Reload the page and try again.", "red")
    except Exception:
        # Dash would show nothing, and the person would believe that it had worked.
        logger.exception("The dashboard could not carry out a click")
        return _notice("The collector could not do that. Its log has the error.", "red")


def _carry_out(collector: Collector, click: Click, actor: str) -> Props:
    controls = collector.controls
    match click.do:
        case "ask_rollback":
            return dialogs.open_rollback(collector, click.run, click.checkpoint)
        case "ask_stop":
            return dialogs.open_stop(collector.queries.outline(click.run))
        case "rollback":
            command = controls.command(click.run, "rollback", views.RollbackRequest(**click.request), actor)
            return _notice(f"Rollback to step {command.to_step:,} requested.")
        case "pause" | "resume" | "stop" as action:
            controls.command(click.run, action, views.CommandRequest(**click.request), actor)
            return _notice(f"{action.capitalize()} requested.")
        case "pin" | "unpin":
            checkpoint = controls.pin(click.run, click.checkpoint or "", click.do == "pin", actor)
            return _notice(f"{'Pinned' if checkpoint.pinned else 'Unpinned'} step {checkpoint.step:,}.")
        case "acknowledge" | "dismiss":
            incident = controls.acknowledge(click.run, click.incident, actor, dismiss=click.do == "dismiss")
            return _notice("Dismissed as a false alarm." if incident.dismissed else "Acknowledged.")
        case "silence":
            request = views.SilenceRequest(**click.request)
            controls.silence(click.run, request, actor)
            return _notice("Silenced." if request.seconds else "No longer silenced.")
    raise Invalid("There is no such action.")


def _notice(message: str, color: str = "teal") -> Props:
    """It also closes the dialogs: after a refusal, what they show is out of date."""
    notice = {"action": "show", "message": message, "color": color, "autoClose": color != "red" and 4000}
    return {"notices": {"sendNotifications": [notice]}, "rollback": {"opened": False}, "stop": {"opened": False}}

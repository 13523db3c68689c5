"""A run's buttons, and the progress of its latest command."""

import time
from typing import Any

from dash import html

from dashboard.page import Visit
from dashboard.parts import button, muted
from dashboard.story import Story
from monitor import views

# How long a command's outcome stays on the page.
SHOWN_SECONDS = {"done": 60, "failed": 3600}


def buttons(visit: Visit, story: Story) -> list[Any]:
    run = story.run
    if not (visit.operator and story.steerable):
        return []
    request = {"attempt": run.attempt}
    if run.state == "paused":
        found = [button("Resume", "resume", run.id, symbol="play", request=request)]
    else:
        found = [button("Pause", "pause", run.id, symbol="pause", request=request)]
    found.append(button("Stop", "ask_stop", run.id, symbol="stop"))
    if run.restorable:
        look = "danger" if run.severity == "critical" else "plain"
        found.append(button("Roll back", "ask_rollback", run.id, symbol="undo", look=look))
    return found


def progress(visit: Visit, story: Story) -> list[Any]:
    """What is under way, and what is switched off."""
    shown = [each for each in story.commands[:-1] if not each.finished_at]
    shown += [each for each in story.commands[-1:] if _recent(each) and (story.steerable or each.action == "stop")]
    strips = [_command(story, each) for each in shown]
    for rule, until in story.run.silences.items():
        what = "All rules are" if rule == "*" else f"The rule {rule} is"
        text = f"{what} silenced for {(until - time.time()) / 60:.0f} more minutes: no action and no notification."
        end = button("Unsilence", "silence", story.run.id, request={"rule": rule, "seconds": 0}, look="small")
        strips.append(html.Div([html.Span(text), end if visit.operator else None], className="card strip"))
    return strips


def _recent(command: views.CommandView) -> bool:
    return command.finished_at is None or time.time() < command.finished_at + SHOWN_SECONDS[command.state]


def _command(story: Story, command: views.CommandView) -> html.Div:
    title = command.action.capitalize()
    stages = {"Requested": True, "Delivered": command.delivered_at is not None}
    if command.action == "rollback":
        title = f"Rollback to step {command.to_step:,}"
        stages["Restored"] = any(each.command_id == command.id for each in story.run.attempts)
    stages["Failed" if command.state == "failed" else "Done"] = command.finished_at is not None
    items = [html.Li(name, className=f"reached {name.lower()}" if reached else "") for name, reached in stages.items()]
    about = html.Span([html.B(title), muted(f" by {command.actor}. {command.detail}")])
    return html.Div([about, html.Ol(items, className="stages")], className="card strip", role="status")

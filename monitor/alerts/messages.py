"""The words in which people are told of events."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from monitor.store.tables import Event, Incident, Level, Run

MAX_LINES = 8
MAX_LINE_LENGTH = 400

# Gravest first. They are named as in Apprise.
_LEVELS: list[Level | None] = ["failure", "warning", "success", None]


@dataclass(frozen=True)
class Message:
    title: str
    body: str
    level: Level


def compose(run: Run, events: Sequence[Event], incidents: dict[int, Incident], public_url: str) -> Message:
    """One message for all of a run's events, headed by the gravest."""
    ranked = sorted(events, key=lambda event: (_LEVELS.index(event.level), event.id))
    lead, shown = ranked[0], sorted(ranked[:MAX_LINES], key=lambda event: event.id)
    lines = [f"Step {event.step}: {event.message}" for event in shown]
    if len(events) > len(shown):
        lines.append(f"And {len(events) - len(shown)} more.")
    link = f"{public_url}/ui/runs/{quote(run.id)}"
    if incident := incidents.get(lead.incident_id or 0):
        link += f"/incidents/{incident.id}"
        if lead.level != "success":
            began = f"It began at step {incident.onset_step}. {incident.body['explanation']}"
            lines += ["", *filter(None, (began, incident.outcome, incident.body["advice"]))]
    body = "\n".join([*map(_plain, lines), "", link])
    return Message(_plain(f"{run.name[:60]}: {lead.message}", 200), body, lead.level or "warning")


def _plain(text: str, limit: int = MAX_LINE_LENGTH) -> str:
    """One line, in which no chat service finds a mention or a disguised link."""
    text = " ".join(text.split())
    text = text if len(text) <= limit else f"{text[: limit - 1]}…"
    text = re.sub(r"<(?=\S)", "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}", text)
    return re.sub(r"@(?=\S)|\](?=\()", "\\g<0>\N{ZERO WIDTH SPACE}", text)

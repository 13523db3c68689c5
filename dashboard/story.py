"""A run with its incidents, checkpoints and commands, read once for a page."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from monitor import views
from monitor.errors import NotFound
from monitor.queries import Queries

ENDED = ("finished", "stopped", "failed")


@dataclass(frozen=True)
class Branch:
    """Steps `first` to `last` of an attempt. The first is the one that it starts from."""

    attempt: int
    first: int
    last: int


@dataclass(frozen=True)
class Story:
    """Its attempts come without their configs; `Queries.attempt` has those."""

    run: views.RunDetail
    incidents: list[views.IncidentView]
    checkpoints: list[views.CheckpointView]
    commands: list[views.CommandView]

    @classmethod
    def read(cls, queries: Queries, run_id: str) -> "Story":
        return cls(*queries.story(run_id))

    @property
    def steerable(self) -> bool:
        return self.run.steerable and self.run.state not in ENDED

    @property
    def open_incidents(self) -> list[views.IncidentView]:
        """Worst first."""
        found = (each for each in self.incidents if each.status == "open" and not each.dismissed)
        return sorted(found, key=lambda each: (each.severity != "critical", each.onset_step))

    @property
    def focus(self) -> views.IncidentView | None:
        """The incident to tell of: the worst open one, or else the latest critical one until it is acknowledged."""
        past = [each for each in self.incidents if each.severity == "critical" and not each.dismissed]
        latest = max(past, key=lambda each: each.id, default=None)
        return next(iter(self.open_incidents), latest if latest and not latest.acknowledged_by else None)

    @property
    def last_healthy(self) -> views.CheckpointView | None:
        usable = (each for each in self.checkpoints if each.health == "healthy" and each.available and each.on_lineage)
        return max(usable, key=lambda each: each.step, default=None)

    def commands_for(self, incident: views.IncidentView) -> list[views.CommandView]:
        """Those that it caused, and a person's rollback that left it behind."""

        def left_behind(command: views.CommandView) -> bool:
            after = command.attempt == incident.attempt and command.created_at >= incident.opened_at
            return command.action == "rollback" and after and incident.status != "resolved"

        return [each for each in self.commands if each.incident_id == incident.id or left_behind(each)]


def find_attempt(run: views.RunDetail, number: int | None) -> views.AttemptView:
    """The current one by default."""
    for attempt in run.attempts:
        if attempt.number == (run.attempt if number is None else number):
            return attempt
    raise NotFound(f"This run has no attempt {number}.")


def lineage(run: views.RunDetail, head: views.AttemptView) -> dict[int, int]:
    """The attempts that lead to `head`, each with its last step on that path."""
    by_id = {each.id: each for each in run.attempts}
    ends, end = {head.number: head.step}, head.branch_step
    while (parent := by_id.get(head.parent_id or "")) and parent.number not in ends:
        ends[parent.number] = end
        head, end = parent, min(end, parent.branch_step)
    return ends


def branches(run: views.RunDetail, head: views.AttemptView) -> list[Branch]:
    """The steps that were trained but do not lead to `head`."""
    ends = lineage(run, head)
    found = (Branch(each.number, max(each.branch_step, ends.get(each.number, -1)), each.step) for each in run.attempts)
    return [each for each in found if each.last > each.first]


def flatten(config: Mapping[str, Any]) -> dict[str, str]:
    """Dotted keys, and values as they would be typed."""

    def walk(node: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
        for key, value in node.items():
            if isinstance(value, dict) and value:
                yield from walk(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    return dict(sorted(walk(config, "")))

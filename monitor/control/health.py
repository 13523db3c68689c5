"""Healthy is earned: a checkpoint is judged by the steps that follow it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from monitor.store.runs import Stretch, lineage, on_lineage
from monitor.store.tables import Attempt, Checkpoint, Incident
from trainer_agent.protocol import Health

# Clean, evaluated steps that must follow a checkpoint.
PROBATION_STEPS = 5
# Some warnings never end, such as steady quantisation noise. After this many steps without escalating they count as
# clean, or a long run would have no recent checkpoint to restart from. The one before the onset stays pinned.
WARNING_PATIENCE_STEPS = 50


def harmful(incidents: Iterable[Incident]) -> list[Incident]:
    """Those that may have touched the weights."""
    return [incident for incident in incidents if incident.cause != "stalled" and not incident.dismissed]


def judge(
    checkpoints: Sequence[Checkpoint], attempts: Mapping[str, Attempt], incidents: Iterable[Incident]
) -> dict[str, Health]:
    # Looked up by id, since this runs at every step and a troubled run has many of each.
    opened_in: dict[str, list[Incident]] = defaultdict(list)
    reached_by: dict[str, list[tuple[Incident, int]]] = defaultdict(list)
    for incident in harmful(incidents):
        opened_in[incident.attempt_id].append(incident)
        if incident.severity == "critical":
            for attempt, last_step in lineage(attempts, incident.attempt_id, since=max(0, incident.onset_step)):
                reached_by[attempt.id].append((incident, last_step))
    followers: dict[str | None, list[Attempt]] = defaultdict(list)
    for attempt in attempts.values():
        followers[attempt.checkpoint_id].append(attempt)

    def health(checkpoint: Checkpoint) -> Health:
        if not checkpoint.finite or checkpoint.kind == "postmortem":
            return "tainted"
        if any(_taints(incident, last_step, checkpoint) for incident, last_step in reached_by[checkpoint.attempt_id]):
            return "tainted"
        # The attempt that saved it, and each one that started from it, can vouch for it.
        for attempt in filter(None, [attempts.get(checkpoint.attempt_id), *followers[checkpoint.id]]):
            if _vouches(attempt, opened_in[attempt.id], checkpoint):
                return "healthy"
        return "probation"

    return {checkpoint.id: health(checkpoint) for checkpoint in checkpoints}


def last_healthy(checkpoints: Sequence[Checkpoint], line: list[Stretch], before: float = math.inf) -> Checkpoint | None:
    """The newest healthy checkpoint on the lineage that precedes step `before`."""
    usable = (each for each in checkpoints if each.health == "healthy" and each.keep and each.step < before)
    found = (each for each in usable if on_lineage(line, each.attempt_id, each.step))
    return max(found, key=lambda each: each.step, default=None)


def _taints(incident: Incident, last_step: int, checkpoint: Checkpoint) -> bool:
    """`last_step` is where the incident's lineage left the checkpoint's attempt."""
    # The starting checkpoint precedes all training. One saved after the run has recovered gets a fresh hearing.
    if checkpoint.kind == "start" or (incident.resolved_step or math.inf) < checkpoint.step:
        return False
    return incident.onset_step <= checkpoint.step <= last_step


def _vouches(attempt: Attempt, incidents: list[Incident], checkpoint: Checkpoint) -> bool:
    clean_from = checkpoint.step
    for incident in sorted(incidents, key=lambda each: each.onset_step):
        ended = incident.resolved_step or math.inf
        if incident.onset_step > clean_from + PROBATION_STEPS or ended < checkpoint.step:
            continue
        if checkpoint.kind == "start" and incident.step > clean_from + PROBATION_STEPS:
            continue  # However early the onset is put, the start is before it.
        if incident.severity == "critical":
            # An onset is an estimate, and the longer the trouble took to show, the rougher it is.
            doubt = max(1, (incident.step - incident.onset_step) // 4)
            return checkpoint.kind != "start" and incident.onset_step > clean_from + doubt
        clean_from = max(clean_from, int(min(ended, checkpoint.step + WARNING_PATIENCE_STEPS)))
    return attempt.step >= clean_from + PROBATION_STEPS

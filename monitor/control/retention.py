"""Which checkpoints are worth their disk space."""

from collections.abc import Collection, Iterable, Sequence

from monitor.control.health import PROBATION_STEPS, harmful, last_healthy
from monitor.store.runs import Stretch, on_lineage
from monitor.store.tables import Checkpoint, Incident

POSTMORTEMS = 2
# The gap between two kept checkpoints may be this many times their age, so their number grows with its logarithm.
GAP_PER_AGE = 1


def reasons_to_keep(
    checkpoints: Sequence[Checkpoint],
    line: list[Stretch],
    incidents: Iterable[Incident],
    targets: Collection[str | None],
) -> dict[str, str]:
    """Why each one stays, for checkpoints in order of step. The others may go. `targets` are rollbacks' targets."""
    head = line[-1].attempt
    kept = [each for each in checkpoints if each.keep]
    trained = [each for each in kept if each.kind != "postmortem" and each.finite]
    current = [each for each in trained if on_lineage(line, each.attempt_id, each.step)]
    ahead = [each for each in trained if each not in current and each.step > head.step]
    healthy = [each for each in current if each.health == "healthy"]
    waiting = [each for each in current if each.health == "probation"]
    before_onsets = []
    for incident in harmful(incidents):
        if incident.status == "open" and incident.attempt_id == head.id:
            before_onsets += [each for each in current if each.step < incident.onset_step][-1:]
            before_onsets += filter(None, [last_healthy(current, line, incident.onset_step)])

    groups = {
        "pinned by a person": [each for each in kept if each.pinned],
        "the target of a rollback": [each for each in kept if each.id in targets],
        "the starting point": [each for each in kept if each.kind == "start"],
        "the last healthy one": healthy[-1:],
        "the last before an open incident": before_onsets,
        "on probation": [each for each in waiting if head.step - each.step <= 2 * PROBATION_STEPS],
        "older, in case of a slow drift": _thinned(healthy, head.step),
        # A person may yet overrule the verdict and carry on from these.
        "not proven healthy, but recent": _thinned(
            [each for each in current if each.step > (healthy[-1].step if healthy else -1)], head.step
        ),
        "ahead of the run, on an abandoned attempt": [each for each in ahead if each.health == "healthy"] + ahead[-1:],
        "for a post-mortem": sorted((each for each in kept if each.kind == "postmortem"), key=_time)[-POSTMORTEMS:],
    }
    return {each.id: reason for reason, group in reversed(groups.items()) for each in group}


def _time(checkpoint: Checkpoint) -> float:
    return checkpoint.time


def _thinned(checkpoints: list[Checkpoint], step: int) -> list[Checkpoint]:
    """The oldest, the newest two, and enough between that going back to any step costs little more than its age."""
    kept = checkpoints[:-3:-1]
    for index in range(len(checkpoints) - 3, -1, -1):
        newer = kept[-1]
        if index == 0 or newer.step - checkpoints[index - 1].step > GAP_PER_AGE * (step - newer.step):
            kept.append(checkpoints[index])
    return kept

"""The table, and the verdict on each target."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean

from benchmarks.recovery.cases import ARMS, KINDS, Arm, Case
from benchmarks.recovery.scoring import Trial

TITLES = {
    "unguarded": "Unguarded",
    "practice": "Today's practice",
    "no-remedy": "Rollback, no remedy",
    "steadyrun": "Steadyrun",
}
CASES = [Case(kind, permanent) for permanent in (False, True) for kind in KINDS]


@dataclass(frozen=True)
class Target:
    wanted: str
    measured: str
    holds: bool


def targets(trials: Sequence[Trial]) -> list[Target]:
    """Those that the trials say something about."""
    ours = _of(trials, "steadyrun")
    mendable = [each for each in ours if each.case and each.case.mendable]
    permanent = [each for each in ours if each.case and each.case.permanent and not each.case.mendable]
    fault_free = [each for each in ours if each.case is None]
    practice = {(each.case, each.seed): each for each in _of(trials, "practice")}
    pairs = [(each, practice[each.case, each.seed]) for each in mendable if (each.case, each.seed) in practice]

    found = []
    if mendable:
        recovered = [each.recovered for each in mendable]
        found.append(Target("90% of mendable runs end within 5%", _share(recovered), mean(recovered) >= 0.9))
    if pairs:
        own, theirs = (sum(each.wasted_steps for each in side) for side in zip(*pairs, strict=True))
        measured = f"{own} steps against {theirs}"
        found.append(Target("They waste at most half the steps of today's practice", measured, 2 * own <= theirs))
    if permanent:
        safe = [all(each.safe_stop.values()) for each in permanent]
        wanted = "Other permanent faults end paused, with the right cause, a healthy checkpoint and no loop"
        found.append(Target(wanted, _share(safe), all(safe)))
    if fault_free:
        left_alone = [not each.interrupted for each in fault_free]
        found.append(Target("Fault-free runs are never interrupted", _share(left_alone), all(left_alone)))
    return found


def render(trials: Sequence[Trial]) -> str:
    by_case = {case: found for case in [None, *CASES] if (found := [each for each in trials if each.case == case])}
    verdicts = [[each.wanted, each.measured, "yes" if each.holds else "**no**"] for each in targets(trials)]

    groups = {case.name if case else "no fault": found for case, found in by_case.items() if not case or case.mendable}
    groups["**all mendable**"] = [each for each in trials if each.case and each.case.mendable]
    scores = [[name, *(_cell(_of(found, arm)) for arm in ARMS)] for name, found in groups.items()]

    others = {case.name: found for case, found in by_case.items() if case and not case.mendable}
    other_scores = [[name, *(_cell(_of(found, arm)) for arm in ARMS)] for name, found in others.items()]
    stops = [[name, *_stops(ours)] for name, found in others.items() if (ours := _of(found, "steadyrun"))]
    tables = [
        _table(["Target", "Measured", "Holds"], verdicts),
        _table(["Mendable fault", *TITLES.values()], scores),
        _table(["Other fault", *TITLES.values()], other_scores),
        _table(["Other fault, under Steadyrun", "Paused", "Right cause", "Healthy checkpoint", "No loop"], stops),
    ]
    return "\n\n".join(tables)


def _of(trials: Sequence[Trial], arm: Arm) -> list[Trial]:
    return [each for each in trials if each.arm == arm]


def _share(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} of {len(flags)} ({mean(flags):.0%})"


def _cell(trials: Sequence[Trial]) -> str:
    """Runs within 5%, the mean score relative to the fault-free run's, and the mean wasted steps."""
    if not trials:
        return ""
    score, wasted = mean(each.relative_score for each in trials), mean(each.wasted_steps for each in trials)
    return f"{sum(each.recovered for each in trials)}/{len(trials)} · {score:.0%} · {wasted:.0f}"


def _stops(trials: Sequence[Trial]) -> list[str]:
    checks = zip(*(each.safe_stop.values() for each in trials), strict=True)
    return [f"{sum(flags)}/{len(flags)}" for flags in checks]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])

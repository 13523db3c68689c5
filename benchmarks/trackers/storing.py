"""How fast points are stored, and how much room they take."""

from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from benchmarks.results import Result, Target
from benchmarks.timing import interleave
from benchmarks.trackers.rivals import US, compare, installed, train
from benchmarks.workload import LEVELS


def points(run: dict[str, Any]) -> int:
    return run["steps"] * len(LEVELS)


def measure(quick: bool) -> list[Result]:
    rivals = installed(quick)
    runs = {name: partial(train, each, each.steps // (2 if quick else 1), verify=True) for name, each in rivals.items()}
    rounds = interleave(runs, 1 if quick else 5)
    if not all(run["lossless"] for run in rounds[US]):
        raise RuntimeError("Steadyrun gave back other values than were logged")
    # The slow trackers store few points, so an empty store's size is not held against any peer.
    empty = {name: 0 if name == US else train(rival, 1)["bytes"] for name, rival in rivals.items()}
    sizes = {
        name if runs[0]["lossless"] else f"{name} (rounded)": [
            (run["bytes"] - empty[name]) / points(run) for run in runs
        ]
        for name, runs in rounds.items()
    }
    work, thrice = "Points stored a second, first call to readable", Target("≥", 3, of="Trackio")
    speed = compare(work, rounds, lambda run: points(run) / run["seconds"], "", thrice)
    collector = [run["collector_cpu"] / run["steps"] for run in rounds[US]]
    return [
        replace(speed, raw=speed.raw | {"collector's CPU seconds a step": collector}),
        compare("Log call in that flood, median", rounds, lambda run: median(run["calls"]), "s"),
        compare("Disk a point, lossless", sizes, float, "B", Target("≤", 12)),
    ]

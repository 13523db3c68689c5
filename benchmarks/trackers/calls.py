"""What logging costs the trainer's process."""

from functools import partial
from statistics import mean, median

from benchmarks.results import Result, Target
from benchmarks.timing import interleave
from benchmarks.trackers.rivals import US, compare, installed, train

# Between calls the trainer lets go of the interpreter, as it does while it waits for a GPU.
PAUSE = 0.001
STEPS = 2000
LOOP = "loop"


def measure(quick: bool) -> list[Result]:
    rivals = installed(quick)
    runs = {name: partial(train, rival, min(STEPS, rival.steps // 2), PAUSE) for name, rival in rivals.items()}
    rounds = interleave(runs | {LOOP: partial(runs[US], loop=True)}, 1 if quick else 3)
    turns = {US: rounds.pop(LOOP), "Trackio": rounds["Trackio"]}
    tenth = Target("≤", 0.1, of="Trackio")
    return [
        compare("Log call of 50 scalars, median", rounds, lambda run: median(run["calls"]), "s", tenth),
        compare("Log call, mean", rounds, lambda run: mean(run["calls"]), "s", tenth),
        compare("A turn of `agent.steps()` with that call, median", turns, lambda run: median(run["calls"]), "s"),
        compare(
            "CPU of the trainer's other threads, a step", rounds, lambda run: run["background"] / run["steps"], "s"
        ),
    ]

"""How long it takes from logging a critical step until the trainer acts on the command."""

import math
import os
import random
import tempfile
import time
from collections.abc import Callable
from statistics import median

from benchmarks.results import Result, Target
from benchmarks.serving import Served, serve
from benchmarks.workload import rows
from trainer_agent import Agent
from trainer_agent.errors import logger
from trainer_agent.protocol import OnCritical

HEALTHY_STEPS = 12
STEP_SECONDS = 0.001


def waiting_step() -> None:
    time.sleep(STEP_SECONDS)


def busy_step() -> None:
    """Pure Python, so the agent's threads get the GIL only when the interpreter takes it away."""
    end = time.perf_counter() + STEP_SECONDS
    while time.perf_counter() < end:
        pass


def trial(served: Served, mode: OnCritical, work: Callable[[], None] = waiting_step) -> float:
    """A run starts to apply non-finite updates. The clock stops at `on_pause` or a rollback's first callback."""
    logged: list[float] = []
    acted: list[float] = []

    def note(_: object) -> None:
        if logged:
            acted.append(time.perf_counter())

    def paused(now: bool) -> None:
        note(now)
        if now:
            served.http.post(f"/api/v1/runs/{agent.run_id}/stop").raise_for_status()

    with tempfile.TemporaryDirectory() as folder, Agent("reaction", on_critical=mode, on_pause=paused) as agent:
        agent.checkpoints(folder, every=10**6, save=note, load=note)
        agent.remedies(skip_data=int, reseed=int)
        for step, row in zip(agent.steps(10_000), rows(10_000), strict=False):
            if acted:
                break
            work()
            if step <= HEALTHY_STEPS:
                agent.log(row)
                continue
            if not logged:
                agent.flush(60)
                time.sleep(
                    random.uniform(0, 0.15)
                )  # so that the agent's threads are caught at any point of their rounds
                logged.append(time.perf_counter())
            agent.observe_gradients(math.nan, skipped=False)
    actions = [command["action"] for command in served.get(f"runs/{agent.run_id}/commands")["commands"]]
    if ("rollback" if mode == "recover" else "pause") not in actions:
        raise RuntimeError(f"on_critical={mode} led to {actions}")
    return acted[0] - logged[0]


def mode_of(number: int) -> OnCritical:
    # One in four is a pause, since each then waits a while for its stop.
    return "recover" if number % 4 else "pause"


def p99(work: str, times: list[float], target: Target | None) -> Result:
    worst = sorted(times)[math.ceil(0.99 * len(times)) - 1]
    return Result(f"{work}, p99 of {len(times)}", worst, "s", {"median": median(times)}, target, {"seconds": times})


def measure(quick: bool) -> list[Result]:
    logger.disabled = True
    with serve() as served:
        os.environ.update(served.env)
        trial(served, "recover")  # the collector's first queries are compiled
        waiting = [trial(served, mode_of(number)) for number in range(20 if quick else 200)]
        busy = [trial(served, "recover", busy_step) for _ in range(10 if quick else 100)]
    return [
        p99("Critical step to pause or rollback", waiting, Target("<", 0.1)),
        p99("The same while Python code holds the GIL", busy, None),
    ]

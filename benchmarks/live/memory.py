"""Whether the agent or the collector grows over a million steps."""

import os
import tempfile
from statistics import median

import psutil

from benchmarks.live.crowd import healthy_steps
from benchmarks.results import Result, Target
from benchmarks.serving import serve
from benchmarks.workload import LEVELS, rows
from trainer_agent import Agent

READINGS = 100
# Steps between checkpoints, and between steps that also have all the RL signals.
SAVE_EVERY = 1000
OBSERVE_EVERY = 50


def measure(quick: bool) -> list[Result]:
    steps, observed = 100_000 if quick else 1_000_000, healthy_steps(64)
    levels = {name: LEVELS[name] for name in ("loss", "entropy", "learning_rate", "perf/mfu", "timing_s/gen")}
    with serve() as served, tempfile.TemporaryDirectory() as folder:
        os.environ.update(served.env)
        processes = {"agent": psutil.Process(), "collector": served.process}
        readings: dict[str, list[int]] = {name: [] for name in processes}
        with Agent("memory") as agent:
            agent.checkpoints(folder, every=SAVE_EVERY, save=str, load=str)
            for step, row in zip(agent.steps(steps), rows(steps, levels), strict=True):
                agent.log(row)
                if step % OBSERVE_EVERY == 0:
                    agent.merge(observed[step // OBSERVE_EVERY % len(observed)])
                if step % (steps // READINGS) == 0:
                    agent.flush(60)
                    for name, process in processes.items():
                        readings[name].append(process.memory_info().rss)
        if (stored := served.get(f"runs/{agent.run_id}")["step"]) != steps:
            raise RuntimeError(f"the collector got to step {stored} of {steps}")
    return [
        # From the second tenth, by when caches have filled, to the last.
        Result(
            f"Growth of the {name}'s memory over {steps:,} steps",
            (median(sizes[-10:]) - median(sizes[10:20])) / 1e6,
            "MB",
            target=Target("<", 5),
            raw={"bytes": sizes},
        )
        for name, sizes in readings.items()
    ]

"""Plants every fault in a real training run, and compares the ways of surviving it."""

import argparse
import logging
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks.recovery.cases import ARMS, KINDS, Setting
from benchmarks.recovery.report import render
from trainer_agent.errors import logger

STEPS = 90
# Ray is slow to start, and a restart replays the same steps however long the run.
STEPS_ON_RAY = 30


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery", description=__doc__)
    parser.add_argument("results", type=Path, help="a folder for each run's result; those it holds are not run again")
    parser.add_argument("--seeds", type=int, nargs="+", default=[301, 302, 303, 304, 305])
    parser.add_argument("--faults", nargs="+", choices=KINDS, default=KINDS, metavar="KIND")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--ray-seeds", type=int, default=1, help="how many of the seeds also run hung-actor, on Ray")
    parser.add_argument("--no-reuse", action="store_true", help="compute every step, even one that was met before")
    args = parser.parse_args()
    local = [kind for kind in args.faults if kind != "hung-actor"]
    ray_seeds = args.seeds[: args.ray_seeds] if "hung-actor" in args.faults else []
    if ray_seeds and not find_spec("ray"):
        parser.error("hung-actor needs Ray: install it, or pass --ray-seeds 0")

    # One thread gives the same numbers on any number of cores. It must be set before torch is imported.
    os.environ["OMP_NUM_THREADS"] = "1"
    from benchmarks.recovery.trials import run_trials

    logger.setLevel(logging.ERROR)
    trials = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["STEADYRUN_HOME"] = scratch
        for seed in args.seeds:
            model = Path(scratch, f"warm-up-{seed}")
            if local:
                setting = Setting(seed, STEPS, model)
                trials += run_trials(setting, local, args.arms, args.results, reuse_steps=not args.no_reuse)
            if seed in ray_seeds:
                setting = Setting(seed, STEPS_ON_RAY, model, on_ray=True)
                trials += run_trials(setting, ["hung-actor"], args.arms, args.results)
    print(render(trials))


if __name__ == "__main__":
    main()

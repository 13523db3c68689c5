"""One collector with 500 live runs at a step a second, and real agents that break among them."""

import multiprocessing
import os
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

from benchmarks.live import crowd, reaction
from benchmarks.results import Result, Target
from benchmarks.serving import STEADYRUN, Served, cpu_seconds, serve, wait_for
from trainer_agent.errors import logger

RUNS = 500
SCRAPE_SECONDS = 15


def stored_steps(served: Served) -> dict[str, int]:
    return {each["id"]: each["step"] for each in served.get("runs", search="fleet-", limit=RUNS)["runs"]}


def under_way(served: Served, started: float) -> bool:
    """Whether the collector has opened all the runs, which start at once, and has caught up with each."""
    steps = stored_steps(served)
    return len(steps) == RUNS and min(steps.values()) > max(5, time.monotonic() - started - 5)


def watch(served: Served, seconds: float) -> list[Result]:
    """Set off one incident after another, and scrape as Prometheus would."""
    reactions, memory = [], 0
    steps, cpu, started = sum(stored_steps(served).values()), cpu_seconds(served.process), time.monotonic()
    scraped = started - SCRAPE_SECONDS
    with ThreadPoolExecutor(1) as prometheus:
        while time.monotonic() < started + seconds:
            if time.monotonic() > scraped + SCRAPE_SECONDS:
                scrape, scraped = prometheus.submit(served.http.get, "/metrics"), time.monotonic()
            reactions.append(reaction.trial(served, reaction.mode_of(len(reactions))))
            memory = max(memory, served.process.memory_info().rss)
        scrape.result().raise_for_status()
    steps, cpu = sum(stored_steps(served).values()) - steps, cpu_seconds(served.process) - cpu
    took = time.monotonic() - started
    return [
        Result(f"Fleet of {RUNS} runs: steps stored a second", steps / took, "", target=Target("≥", 0.99 * RUNS)),
        Result("Fleet: the collector's memory", memory / 1e6, "MB", target=Target("<", 1000)),
        Result("Fleet: the collector's share of one core", 100 * cpu / took, "%"),
        reaction.p99("Fleet: critical step to command", reactions, Target("<", 1)),
    ]


def measure(quick: bool) -> list[Result]:
    logger.disabled = True
    records, context = crowd.step_records(crowd.healthy_steps(64)), multiprocessing.get_context("spawn")
    with serve() as served, context.Manager() as manager, ProcessPoolExecutor(1, context) as pool:
        create = [STEADYRUN, "token", "create", "fleet", "--role", "trainer"]
        token = subprocess.run(create, env=served.env, check=True, capture_output=True, text=True).stdout.strip()
        os.environ.update(served.env, STEADYRUN_TOKEN=token)
        done = manager.Event()
        trained = pool.submit(crowd.train, served.url, token, [f"fleet-{each}" for each in range(RUNS)], records, done)
        try:
            wait_for(partial(under_way, served, time.monotonic()), "the runs to start", pause=1)
            results = watch(served, 15 if quick else 90)
        finally:
            done.set()
        for run_id, step in trained.result().items():
            if served.get(f"runs/{run_id}/series", name="loss")["steps"] != list(range(1, step + 1)):
                raise RuntimeError(f"the steps of {run_id} were not stored exactly once")
    return results

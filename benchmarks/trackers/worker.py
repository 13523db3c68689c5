"""One run of one tracker, in that tracker's environment. It is started by `benchmarks.trackers.rivals`."""

import importlib
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.trackers.drivers import Driver
from benchmarks.workload import LEVELS, Row, rows


def log_calls(driver: Driver, data: list[Row], pause: float) -> list[float]:
    log, clock, times = driver.log, time.perf_counter, []
    for step, row in enumerate(data, 1):
        started = clock()
        log(row, step=step)
        times.append(clock() - started)
        if pause:
            time.sleep(pause)
    return times


def loop_turns(driver: Any, data: list[Row], pause: float) -> list[float]:
    """From a call of `log` until `agent.steps()` gives the next step."""
    agent, clock, times, started = driver.agent, time.perf_counter, [], 0.0
    for step in agent.steps(len(data)):
        times.append(clock() - started)
        row = data[step - 1]
        time.sleep(pause)
        started = clock()
        agent.log(row)
    return times[1:]


def check(driver: Driver, data: list[Row]) -> bool:
    """Raise unless each point comes back once and close to its value. Return whether all are equal to the bit."""
    points = sorted(point for point in driver.read() if point[0] in data[0])
    logged = [(name, step, row[name]) for name in sorted(data[0]) for step, row in enumerate(data, 1)]
    if len(points) != len(logged):
        raise RuntimeError(f"{len(logged)} points were logged, and {len(points)} came back")
    for point, original in zip(points, logged, strict=True):
        if point[:2] != original[:2] or not math.isclose(point[2], original[2], rel_tol=1e-6):
            raise RuntimeError(f"{original} came back as {point}")
    return points == logged


def run(tracker: str, folder: Path, steps: int, pause: float, loop: bool, verify: bool) -> dict[str, Any]:
    data = list(rows(steps, LEVELS))
    driver = importlib.import_module(f"benchmarks.trackers.drivers.{tracker}").Driver(folder)
    # A tracker may keep or change what it is given.
    given = [dict(row) for row in data]
    other_threads, started = time.process_time() - time.thread_time(), time.perf_counter()
    calls = (loop_turns if loop else log_calls)(driver, given, pause)
    driver.finish()
    return {
        "seconds": time.perf_counter() - started,
        "background": time.process_time() - time.thread_time() - other_threads,
        "calls": calls,
        "lossless": check(driver, data) if verify else None,
    }


if __name__ == "__main__":
    tracker, folder, options, answer = sys.argv[1:]
    Path(answer).write_text(json.dumps(run(tracker, Path(folder), **json.loads(options))))

"""The parts of the benchmark, in the order of its table."""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from benchmarks.results import Result

# Each module has `measure(quick: bool) -> list[Result]`.
PARTS = {
    "log": "benchmarks.trackers.calls",
    "store": "benchmarks.trackers.storing",
    "chart": "benchmarks.trackers.charts",
    "import": "benchmarks.trackers.importing",
    "signals": "benchmarks.signals",
    "overhead": "benchmarks.overhead",
    "reaction": "benchmarks.live.reaction",
    "restore": "benchmarks.restore",
    "fleet": "benchmarks.live.fleet",
    "memory": "benchmarks.live.memory",
}


def measure(part: str, quick: bool) -> list[Result]:
    """In a process of its own, so that no part inherits another's imports, threads or heap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, part, quick).result()


def _measure(part: str, quick: bool) -> list[Result]:
    os.dup2(2, 1)  # only the table goes to standard output
    return importlib.import_module(PARTS[part]).measure(quick)

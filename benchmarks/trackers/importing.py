"""How long a training script waits for the tracker's import."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.results import Result, Target
from benchmarks.timing import interleave
from benchmarks.trackers.rivals import Rival, compare, installed, python


def import_seconds(rival: Rival, home: Path) -> float:
    script = f"import time; started = time.perf_counter(); {rival.statement}; print(time.perf_counter() - started)"
    return float(python(rival, ["-c", script], home).splitlines()[-1])


def measure(quick: bool) -> list[Result]:
    with tempfile.TemporaryDirectory(prefix="steadyrun-bench-") as home:
        imports = {name: partial(import_seconds, rival, Path(home)) for name, rival in installed(quick).items()}
        interleave(imports, 1)  # compiles the byte code and fills the disk cache
        rounds = interleave(imports, 3 if quick else 5)
    return [compare("`from trainer_agent import Agent`", rounds, float, "s", Target("≤", 0.5, of="Trackio"))]

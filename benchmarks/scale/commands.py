"""The `steadyrun` command, from the start of its process to its end."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import psutil

from benchmarks.scale.endpoints import typical
from benchmarks.scale.population import Site
from benchmarks.serving import STEADYRUN, serve
from benchmarks.timing import seconds

REPEATABLE = ["--help", "runs", "checkpoints long", "rollback troubled --dry-run", "upload", "token list"]


def run_command(site: Site, *arguments: str) -> tuple[float, float]:
    """Its seconds, and its peak megabytes."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([STEADYRUN, *arguments], env=site.served.env, stdout=subprocess.DEVNULL)
    # The kernel's own peak would count this process's memory, from before the exec.
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.005)
    if process.returncode:
        raise RuntimeError(f"steadyrun {' '.join(arguments)} failed")
    return time.perf_counter() - started, peak / 1e6


def measure(site: Site) -> Iterator[tuple[str, float, str]]:
    for command in REPEATABLE:
        yield f"`steadyrun {command}`", typical(partial(run_command, site, *command.split())), "s"
    for action in ("pause", "resume"):
        yield f"`steadyrun {action} long --wait 0`", run_command(site, action, "long", "--wait", "0")[0], "s"
        site.trainers["long"].obey()
    with tempfile.TemporaryDirectory(prefix="steadyrun-bench-") as folder:
        backup, url = f"{folder}/backup", f"--database-url=sqlite:///{folder}/restored.db"
        yield "`steadyrun backup`", seconds(partial(run_command, site, "backup", backup)), "s"
        yield "`steadyrun restore`", seconds(partial(run_command, site, "restore", backup, url)), "s"
        started = time.perf_counter()
        with serve(url):
            yield "`steadyrun serve`, until it answers", time.perf_counter() - started, "s"

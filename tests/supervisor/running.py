"""`steadyrun run` as a process of its own."""

import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support import wait_for

ROOT = Path(__file__).parents[2]
RUN = [sys.executable, "-m", "monitor.cli", "run"]


class Job:
    def __init__(self, process, out, err):
        self.process, self._out, self._err = process, out, err

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    @property
    def run_id(self):
        return wait_for(lambda: re.search(r"run (\S+) follows", self.err), 30)[1]

    def wait(self, seconds=40):
        return self.process.wait(seconds)


@contextmanager
def supervised(folder, *words, **options):
    """Whatever a failing test leaves running is killed."""
    number = len(list(folder.glob("*.out")))
    out, err = folder / f"{number}.out", folder / f"{number}.err"
    with out.open("wb") as stdout, err.open("wb") as stderr:
        streams = {"stdout": stdout, "stderr": stderr, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen([*RUN, *map(str, words)], cwd=ROOT, **streams | options)
    try:
        yield Job(process, out, err)
    finally:
        if process.poll() is None:
            kill(process)
        print(err.read_text()[-6000:])


def kill(process):
    for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
        with suppress(psutil.Error):
            each.kill()
    process.wait()


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def until(collector, run_id, condition, seconds=30):
    def met():
        answer = collector.http.get(f"/api/v1/runs/{run_id}")
        return answer.is_success and condition(answer.json())

    wait_for(met, seconds)

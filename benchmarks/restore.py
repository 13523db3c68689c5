"""Restoring SmolLM2-135M and its Adam state: from a snapshot in memory, from disk, and by starting again."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.results import Result, Target
from benchmarks.serving import ROOT, Served, serve, wait_for
from benchmarks.smollm import Training
from benchmarks.timing import interleave, seconds
from trainer_agent import Agent

CACHED, UNCACHED = "disk, cached", "disk, not cached"


class Run:
    """A real agent that has saved the present state, and goes back to it."""

    def __init__(self, training: Training, served: Served, name: str, memory_gb: float | None) -> None:
        self._training, self._served = training, served
        self._expected = training.fingerprint()
        self.folder = served.home / name
        self.agent = Agent(name)
        self.agent.checkpoints(self.folder, every=1000, state=training.state, memory_gb=memory_gb)
        self._steps = self.agent.steps(1000)
        next(self._steps)
        assert self.agent._steering.checkpoints
        self._checkpoints = self.agent._steering.checkpoints
        self._checkpoints.wait()
        self._record = self._checkpoints.keeper.ledger.entries()[0].record

    def restore(self, *, cached: bool = True) -> float:
        """Checking what will be read, and loading it."""

        def check_and_load() -> None:
            assert self._checkpoints.intact(self._record)
            self._checkpoints.load(self._record)

        return self._time(check_and_load, cached)

    def roll_back(self) -> float:
        """From the end of a step to the start of the next, the post-mortem included."""
        run, done = f"runs/{self.agent.run_id}", len(self.agent.rollbacks)
        self.agent.flush(60)
        order = {"checkpoint_id": self._record.id, "remedies": []}
        self._served.http.post(f"/api/v1/{run}/rollback", json=order).raise_for_status()
        wait_for(lambda: all(c["state"] != "pending" for c in self._served.get(f"{run}/commands")["commands"]), "it")
        self.agent.flush(60)
        taken = self._time(partial(next, self._steps), cached=True)
        assert len(self.agent.rollbacks) == done + 1
        for _ in range(2):  # A command is done once steps flow again.
            self.agent.log({"loss": 1.0})
            next(self._steps)
        return taken

    def _time(self, action: Callable[[], object], cached: bool) -> float:
        with torch.no_grad():
            for parameter in self._training.model.parameters():
                parameter.add_(1)
                self._training.optimizer.state[parameter]["exp_avg"].add_(1)
        set_page_cache(Path(self._record.path), cached)
        self._training.finish()
        taken = seconds(action) + seconds(self._training.finish)
        self._checkpoints.wait()
        assert self._training.fingerprint() == self._expected
        return taken


def set_page_cache(folder: Path, cached: bool) -> None:
    for path in folder.glob("*.distcp"):
        with path.open("rb") as file:
            if not cached:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while cached and file.read(4 << 20):
                pass


def restart(folder: Path) -> float:
    """From starting a new trainer until it could take its first step."""
    set_page_cache(next(folder.glob("step-*")), cached=True)
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", __name__, folder], stdout=subprocess.PIPE, cwd=ROOT) as trainer:
        assert trainer.stdout and trainer.stdout.readline() == b"restored\n"
        return time.perf_counter() - began


def measure(quick: bool) -> list[Result]:
    training = Training(width=16)
    training.update()
    with serve() as served:
        os.environ.update(served.env)
        memory, disk = Run(training, served, "memory", None), Run(training, served, "disk", 0)
        with memory.agent, disk.agent:
            rivals = {"memory": memory.restore, CACHED: disk.restore, UNCACHED: partial(disk.restore, cached=False)}
            restores = interleave(rivals, 1 if quick else 3)
            rollbacks = interleave({"memory": memory.roll_back, CACHED: disk.roll_back}, 1 if quick else 3)
        rollbacks["restart"] = [restart(disk.folder)]

    def result(work: str, times: dict[str, list[float]], target: Target | None = None) -> Result:
        medians = {name: median(taken) for name, taken in times.items()}
        return Result(work, medians.pop("memory"), "s", medians, target, raw=times)

    return [
        result("Restoring SmolLM2-135M and Adam from memory", restores, Target("≤", 1 / 3, of=CACHED)),
        result("The whole rollback, with its post-mortem", rollbacks),
    ]


if __name__ == "__main__":
    restarted = Training()
    with Agent("disk") as agent:
        agent.checkpoints(sys.argv[1], every=1000, state=restarted.state)
        next(agent.steps(1000))
        restarted.finish()
        print("restored" if restarted.optimizer.state else "fresh", flush=True)

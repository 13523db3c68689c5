"""Which trackers are installed, and how to run each without its reaching any network."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.results import Result, Target
from benchmarks.serving import ROOT, cpu_seconds, serve

US = "Steadyrun"
SILENT = {
    "DO_NOT_TRACK": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}


@dataclass(frozen=True)
class Rival:
    name: str
    driver: str
    # What a training script imports.
    statement: str
    # How many steps it stores in a few seconds.
    steps: int

    @property
    def venv(self) -> Path:
        return Path(sys.prefix) if self.name == US else ROOT / ".venv-trackers" / self.driver

    @property
    def python(self) -> str:
        return str(self.venv / "bin" / "python")


RIVALS = [
    Rival(US, "steadyrun", "from trainer_agent import Agent", 20_000),
    Rival("Trackio", "trackio", "import trackio", 20_000),
    Rival("TensorBoard", "tensorboard", "import tensorboard.summary.writer.event_file_writer", 5000),
    Rival("W&B", "wandb", "import wandb", 5000),
    Rival("MLflow", "mlflow", "import mlflow", 100),
    Rival("Aim", "aim", "from aim import Run", 200),
]
# The targets are set against these.
REQUIRED = (US, "Trackio", "TensorBoard")


def installed(quick: bool) -> dict[str, Rival]:
    """A quick run leaves out those that no target names."""
    found = {each.name: each for each in RIVALS if each.name == US or (each.venv / ".installed").exists()}
    if missing := [name for name in REQUIRED if name not in found]:
        raise RuntimeError(f"{' and '.join(missing)} must be installed first: run scripts/install-trackers")
    return {name: each for name, each in found.items() if name in REQUIRED or not quick}


def environment(home: Path) -> dict[str, str]:
    """None of the user's settings, accounts or proxies."""
    return SILENT | {"PATH": os.defpath, "HOME": str(home), "PYTHONPATH": str(ROOT), "TRACKIO_DIR": str(home / "data")}


def python(rival: Rival, arguments: Sequence[str], home: Path, **variables: str) -> str:
    env = environment(home) | variables
    done = subprocess.run([rival.python, *arguments], cwd=home, env=env, capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise RuntimeError(f"{rival.name} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def train(rival: Rival, steps: int, pause: float = 0, *, loop: bool = False, verify: bool = False) -> dict[str, Any]:
    """What the worker measured in a new process and an empty store, and the `bytes` that the store then holds."""
    options = json.dumps({"steps": steps, "pause": pause, "loop": loop, "verify": verify})
    with tempfile.TemporaryDirectory(prefix="steadyrun-bench-") as name:
        home, figures = Path(name), {}
        data, answer = home / "data", home / "answer.json"
        data.mkdir()
        with ExitStack() as stack:
            variables = {}
            if rival.name == US:
                served = stack.enter_context(serve(home=data))
                variables = {name: value for name, value in served.env.items() if name.startswith("STEADYRUN_")}
                idle = cpu_seconds(served.process)
                stack.callback(lambda: figures.update(collector_cpu=cpu_seconds(served.process) - idle))
            arguments = ["-m", "benchmarks.trackers.worker", rival.driver, str(data), options, str(answer)]
            python(rival, arguments, home, **variables)
        size = sum(path.lstat().st_size for path in data.rglob("*") if path.is_file())
        return figures | json.loads(answer.read_text()) | {"steps": steps, "bytes": size}


def compare[T](
    work: str, rounds: Mapping[str, list[T]], figure: Callable[[T], float], unit: str, target: Target | None = None
) -> Result:
    """Each rival's median over the rounds."""
    raw = {name: [figure(each) for each in answers] for name, answers in rounds.items()}
    medians = {name: statistics.median(figures) for name, figures in raw.items()}
    return Result(work, medians.pop(US), unit, medians, target, raw)

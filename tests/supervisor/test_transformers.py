"""A real Transformers Trainer under supervision."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from tests.supervisor.running import ROOT, supervised, until
from tests.support import wait_for

pytestmark = pytest.mark.timeout(240)

SETTINGS = "--learning_rate 5e-3 --max_steps 120 --per_device_train_batch_size 16 --use_cpu --report_to none"


def documented(tmp_path):
    """The manual's first command, with our script and folder."""
    line = re.search(r"^steadyrun run (.*)", (ROOT / "docs/supervisor.md").read_text(), re.MULTILINE)[1]
    ours = {"python": sys.executable, "train.py": "tests/supervisor/hf_trainer.py", "out": tmp_path / "out"}
    return [ours.get(word, word) for word in shlex.split(line)] + SETTINGS.split()


def history(tmp_path, key):
    rows = json.loads((tmp_path / "out/checkpoint-120/trainer_state.json").read_text())["log_history"]
    return {row["step"]: row[key] for row in rows if key in row}


def batches(tmp_path):
    """Data seed -> step -> batch."""
    found = {}
    for line in (tmp_path / "batches").read_text().splitlines():
        step, seed, batch = line.split()
        found.setdefault(seed, {})[int(step)] = batch
    return found


@pytest.mark.parametrize(
    ("words", "streams"),
    [
        ([], {}),
        pytest.param([], {"stdout": subprocess.DEVNULL, "stderr": subprocess.STDOUT}, marks=pytest.mark.slow),
        pytest.param(["--disable_tqdm", "true"], {}, marks=pytest.mark.slow),
        pytest.param(["--logging_steps", "2"], {}, marks=pytest.mark.slow),
    ],
    ids=["two streams", "one stream", "no progress bar", "every other step"],
)
def test_a_diverging_trainer_is_relaunched_with_a_lower_rate(tmp_path, collector, words, streams):
    with supervised(tmp_path, "--run-id", "sft", *documented(tmp_path), *words, **streams) as job:
        assert job.wait(200) == 0
    commands = collector.get("sft", "commands")
    assert commands
    assert {(each["action"], each["state"]) for each in commands} == {("rollback", "done")}

    # The trainer's own record shows the rescue, and the collector has each number at the trainer's step.
    losses, rates = history(tmp_path, "loss"), history(tmp_path, "learning_rate")
    assert losses[120] < losses[50] * 1.1
    assert rates[120] <= 0.02
    seen = collector.series("sft", "loss")
    assert dict(zip(seen["steps"], seen["values"], strict=True)) == pytest.approx(losses, rel=1e-3)
    # The rate was to blame, so the data stays as it was.
    assert list(batches(tmp_path)) == ["None"]


@pytest.mark.slow
def test_a_relaunch_with_a_new_seed_trains_on_other_batches(tmp_path, collector):
    words = ["--run-id", "sft", "--on-critical", "pause", *documented(tmp_path), "--max_steps", 10**6]
    with supervised(tmp_path, *words) as job:
        until(collector, "sft", lambda run: run["state"] == "paused", 100)
        collector.post("sft", "rollback", remedies={"reseed": 7}).raise_for_status()
        wait_for(lambda: 56 in batches(tmp_path).get("7", {}), 100)
        collector.post("sft", "stop").raise_for_status()
        assert job.wait(100) == 0
    assert batches(tmp_path)["None"][55] != batches(tmp_path)["7"][55]

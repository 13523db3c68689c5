import shlex
from pathlib import Path

import pytest

from monitor.supervisor.command import Command
from monitor.supervisor.history import History
from tests.supervisor.running import ROOT
from trainer_agent.protocol import SetupRecord, StepRecord


def command(line):
    return Command(tuple(shlex.split(line)))


@pytest.mark.parametrize(
    ("line", "name", "folder", "added"),
    [
        (
            "torchrun sft.py --output_dir=a --output_dir 'b c' --save_steps 5",
            "sft",
            "b c",
            "--resume_from_checkpoint X",
        ),
        ("python own.py --output_dir out --run_name mine", "mine", "out", ""),
        ("python -m verl.trainer.main_ppo ++trainer.default_local_dir=ck", "verl.trainer.main_ppo", "ck", ""),
        ("bash go.sh trainer.resume_mode=disable", "go", None, "trainer.resume_mode=auto"),
        ("bash go.sh 'trainer.default_local_dir=${oc.env:OUT}'", "go", None, ""),
        ("uv run examples/run_grpo.py checkpointing.checkpoint_dir=results/a", "run_grpo", "results/a", ""),
    ],
)
def test_what_a_command_says_and_how_it_resumes(line, name, folder, added):
    given = command(line)
    assert (given.name, given.checkpoints) == (name, folder and Path(folder))
    assert given.resuming(Path("X")).words == (*given.words, *added.split())


def test_a_job_that_a_relaunch_would_double_is_only_watched(monkeypatch):
    for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.delenv(name, raising=False)
    for line in ("ray job submit -- python a.py", "sbatch a.sh", "docker run image", "torchrun --nnodes=2 a.py"):
        assert command(line).beyond_control(), line
    for line in ("torchrun --nnodes 1 --nproc_per_node 8 a.py", "srun torchrun --nnodes 4 a.py"):
        assert not command(line).beyond_control(), line
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert command("python a.py").beyond_control()


@pytest.mark.parametrize("page", ["supervisor.md", "nemo-rl.md", "verl.md"])
def test_the_manual_s_commands_parse_and_name_a_checkpoint_folder(page):
    from typer.main import get_command

    from monitor.cli.app import app

    lines = (ROOT / "docs" / page).read_text().replace("\\\n", "").splitlines()
    lines = [line for line in lines if line.startswith("steadyrun run ")]
    assert lines
    for line in lines:
        given = get_command(app).commands["run"].make_context("run", shlex.split(line)[2:]).params
        assert given["checkpoints"] or Command(tuple(given["command"])).checkpoints


@pytest.mark.parametrize(
    ("steps", "branches"),
    [([11, 12, 13], [10]), ([1, 2, 3], [10, -1]), ([11, 13, 12, 14], [10]), ([11, 12, 13, 14, 12, 13], [10, 11])],
    ids=["resumed", "started over", "a late line", "restarted itself"],
)
def test_steps_that_go_back_start_an_attempt_unless_they_are_just_late(steps, branches):
    class Link:
        begun, sent = [], []
        outbox = property(lambda self: self)
        put = sent.append

        def begin(self, _setup, branch, *_):
            self.begun.append(branch)

        def progressed(self):
            pass

    history = History(Link(), SetupRecord)
    history.begin(10)
    for step in steps:
        history.add(StepRecord(step=step, time=0, values={}), training=True)
    assert (Link.begun, [record.step for record in Link.sent]) == (branches, steps)

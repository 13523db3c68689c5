import math
import re
import threading
from pathlib import Path

import pytest

from tests.integrations.trackers import keep_local, mlflow_series, tensorboard_series, wandb_rows
from trainer_agent import Agent
from trainer_agent.integrations.trackers import to_mlflow, to_tensorboard, to_wandb

pytestmark = pytest.mark.timeout(120)

SNIPPETS = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/trackers.md").read_text(), re.DOTALL)
LOSSES = [(1, 1.0), (2, 0.5), (3, 0.25)]
# A rollback from step 4 to step 1.
STEPS = [1, 2, 3, 4, 2, 3, 4, 5, 6]


@pytest.fixture(autouse=True)
def local(monkeypatch, tmp_path):
    keep_local(monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def wandb():
    import wandb

    yield wandb
    wandb.teardown()


def run_snippet(word):
    def train(agent):
        for step in agent.steps(3):
            agent.log({"loss": 2.0 ** (1 - step), "odd: name/../(1)": math.nan})

    [snippet] = [each for each in SNIPPETS if word in each]
    exec(snippet, {"train": train})


def test_the_wandb_snippet(collector, wandb, tmp_path):
    run_snippet("to_wandb")
    assert [(row["steadyrun/step"], row["steadyrun/loss"]) for row in wandb_rows(tmp_path)] == LOSSES


def test_the_tensorboard_snippet(collector):
    run_snippet("to_tensorboard")
    assert tensorboard_series("runs/my-run", "steadyrun/loss") == LOSSES


def test_the_mlflow_snippet(collector):
    import mlflow

    run_snippet("to_mlflow")
    run_id = mlflow.last_active_run().info.run_id
    assert mlflow_series(run_id, "steadyrun/loss") == LOSSES
    assert len(mlflow_series(run_id, "steadyrun/odd_ name/_/_1_")) == 3


def test_the_plain_function_snippet(collector, capsys):
    run_snippet("lambda")
    assert capsys.readouterr().out == "1 1.0\n2 0.5\n3 0.25\n"


@pytest.mark.parametrize(
    ("numbered", "commit", "theirs", "ours"),
    [
        # W&B itself refuses the user's replayed steps 2 and 3. Steadyrun costs them none of the others.
        (True, False, [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6]),
        (False, False, STEPS, STEPS),
        (False, True, STEPS, STEPS),
    ],
)
def test_wandb_through_a_rollback(wandb, tmp_path, numbered, commit, theirs, ours):
    forward = to_wandb(commit=commit)
    with wandb.init() as run:
        for step in STEPS:
            run.log({"own": step}, step=step if numbered else None)
            forward(step, {"loss": 1.0})
    rows = wandb_rows(tmp_path)
    assert [row["own"] for row in rows if "own" in row] == theirs
    assert [row["steadyrun/step"] for row in rows if "steadyrun/loss" in row] == ours


def test_tensorboard_through_a_rollback(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        forward = to_tensorboard(writer, prefix="")
        for number, step in enumerate(STEPS):
            forward(step, {"loss": number})
    assert tensorboard_series(tmp_path, "loss") == [(step, number) for number, step in enumerate(STEPS)]


def test_a_step_does_not_wait_for_mlflow(monkeypatch):
    import mlflow
    from mlflow.store.tracking.file_store import FileStore

    answering = threading.Event()

    def held(original):
        def call(*args, **kwargs):
            assert threading.current_thread() is not threading.main_thread()
            answering.wait(60)
            return original(*args, **kwargs)

        return call

    client = mlflow.MlflowClient()
    run_id = client.create_run(client.create_experiment("test")).info.run_id
    with monkeypatch.context() as patch:
        patch.setattr(FileStore, "_get_run_info", held(FileStore._get_run_info))
        forward = to_mlflow(run_id)
        try:
            for step in STEPS:
                forward(step, {"loss": step})
        finally:
            answering.set()
    assert {step for step, _ in mlflow_series(run_id, "steadyrun/loss")} == set(STEPS)


@pytest.mark.parametrize(("forwarder", "advice"), [(to_wandb, "wandb.init()"), (to_mlflow, "mlflow.start_run()")])
def test_a_tracker_that_was_not_started_costs_one_warning(collector, caplog, forwarder, advice):
    with Agent("test", forward=forwarder()) as agent:
        assert list(agent.steps(3)) == [1, 2, 3]
    assert caplog.text.count(advice) == 1

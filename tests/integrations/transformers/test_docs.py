import re
from pathlib import Path

import pytest

from tests.integrations.trackers import keep_local, mlflow_series, tensorboard_series, wandb_rows
from tests.integrations.transformers.trainers import fine_tuner, grpo, guarded, history, series

pytestmark = pytest.mark.timeout(120)

PAGE = Path(__file__).parents[3] / "docs/transformers.md"


def test_the_snippets(collector, model_path, tmp_path):
    first, second, relaunch = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    exec(first, {"trainer": fine_tuner(model_path, tmp_path / "tuned", max_steps=6)})
    exec(second, {"trainer": grpo(model_path, tmp_path / "grpo", max_steps=2)})
    exec(relaunch, {"trainer": fine_tuner(model_path, tmp_path / "tuned", max_steps=7)})
    runs = {(run["name"], run["state"], run["step"]) for run in collector.get("")["runs"]}
    assert runs == {("my-fine-tune", "finished", 7), ("my-grpo", "finished", 2)}


@pytest.mark.parametrize("every", [4, pytest.param(None, marks=pytest.mark.slow)])
def test_signals_reach_the_loggers_of_report_to(collector, model_path, tmp_path, monkeypatch, every):
    keep_local(monkeypatch, tmp_path)
    import mlflow
    import wandb

    settings = {"report_to": ["tensorboard", "wandb", "mlflow"], "max_steps": 6, "logging_steps": 3}
    trainer = guarded(fine_tuner(model_path, tmp_path / "out", **settings), every=every)
    try:
        trainer.train()
    finally:
        wandb.finish()
        wandb.teardown()
        mlflow.end_run()

    norms = series(collector, trainer, "grad_norm")
    expected, name = [(3, max(norms[:3])), (6, max(norms[3:]))], "steadyrun/grad_norm_max"
    assert expected != [(3, norms[2]), (6, norms[5])]
    assert tensorboard_series(tmp_path / "events", f"train/{name}") == expected
    assert mlflow_series(mlflow.last_active_run().info.run_id, name) == expected
    rows = [row for row in wandb_rows(tmp_path) if f"train/{name}" in row]
    assert [(row["train/global_step"], row[f"train/{name}"]) for row in rows] == expected
    assert "steadyrun" not in str(history(trainer))

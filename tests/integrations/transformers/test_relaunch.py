import pytest
import torch
from transformers.trainer_utils import get_last_checkpoint

from tests.integrations.transformers.trainers import (
    At,
    Killed,
    fine_tuner,
    guarded,
    history,
    kill,
    roll_back,
    series,
    weights,
)

pytestmark = pytest.mark.timeout(120)

SAVING = {"save_strategy": "steps", "save_steps": 3}


def killed_at(step, trainer, **arguments):
    trainer.add_callback(At(step, kill))
    with pytest.raises(Killed):
        trainer.train(**arguments)
    return trainer


def run_id(trainer):
    return trainer.steadyrun.agent.run_id


def names(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize("resume", [True, *(pytest.param(each, marks=pytest.mark.slow) for each in (None, "path"))])
def test_a_relaunch_continues_the_run_from_a_healthy_point(collector, model_path, tmp_path, resume):
    plain = fine_tuner(model_path, tmp_path / "plain")
    plain.train()
    output = tmp_path / "out"
    first = killed_at(15, guarded(fine_tuner(model_path, output, save_total_limit=1, **SAVING)))
    assert collector.get(run_id(first))["state"] == "failed"
    second = guarded(fine_tuner(model_path, output, save_total_limit=1, **SAVING))
    second.train(resume_from_checkpoint=get_last_checkpoint(output) if resume == "path" else resume)

    assert run_id(second) == run_id(first)
    assert second.record.ran == plain.record.ran[8:]
    assert [row.get("loss") for row in history(second)] == [row.get("loss") for row in history(plain)]
    assert len(series(collector, second, "loss")) == 16


@pytest.mark.slow
def test_remedies_survive_a_relaunch(collector, model_path, tmp_path):
    def remedied(name):
        trainer = guarded(fine_tuner(model_path, tmp_path / name, max_steps=20))
        return roll_back(trainer, collector, 10, 4, {"skip_data": 6, "scale_lr": 0.5, "reseed": 1})

    whole = remedied("whole")
    whole.train()
    # Before the remedied attempt has a healthy restore point of its own, and after.
    killed_at(11, remedied("cut"))
    second = killed_at(19, guarded(fine_tuner(model_path, tmp_path / "cut", max_steps=20)))
    third = guarded(fine_tuner(model_path, tmp_path / "cut", max_steps=20))
    third.train()
    assert (second.record.steps[0], third.record.steps[0]) == (5, 13)
    assert torch.equal(weights(third.model), weights(whole.model))


def test_checkpoints_of_an_abandoned_attempt_are_moved_aside(collector, model_path, tmp_path, caplog):
    (tmp_path / "checkpoint-900").mkdir()
    trainer = roll_back(guarded(fine_tuner(model_path, tmp_path, **SAVING)), collector, 10, 4)
    trainer.add_callback(At(10, lambda: trainer.add_callback(At(5, kill))))
    with pytest.raises(Killed):
        trainer.train()
    assert names(tmp_path) == ["checkpoint-3", "checkpoint-900"]
    assert names(tmp_path / "_abandoned") == ["checkpoint-6", "checkpoint-9"]
    assert (tmp_path / "_abandoned" / "checkpoint-9" / "model.safetensors").exists()
    assert "checkpoint-9 was saved after the restored step 4" in caplog.text


@pytest.mark.slow
def test_a_best_checkpoint_is_not_one_from_an_abandoned_attempt(collector, model_path, tmp_path):
    settings = SAVING | {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True, "max_steps": 12}
    trainer = guarded(fine_tuner(model_path, tmp_path, save_total_limit=1, **settings))
    roll_back(trainer, collector, 11, 4, {"scale_lr": 0.1}).train()
    assert [str(tmp_path / name) for name in names(tmp_path)] == [trainer.state.best_model_checkpoint]
    assert trainer.state.best_metric in series(collector, trainer, "eval_loss")


@pytest.mark.slow
def test_guarding_begins_at_a_checkpoint_of_an_unguarded_run(collector, model_path, tmp_path):
    def build(name):
        # The Trainer's own resume does not repeat a random collator.
        return fine_tuner(model_path, tmp_path / name, hidden=0, **SAVING)

    plain = build("plain")
    plain.train()
    killed_at(4, build("out"))
    trainer = roll_back(guarded(build("out")), collector, 10, 3)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.record.ran == plain.record.ran[3:10] + plain.record.ran[3:]


@pytest.mark.slow
def test_what_makes_a_new_run(collector, model_path, tmp_path, caplog):
    def build(**settings):
        return fine_tuner(model_path, tmp_path, **SAVING | {"max_steps": 4} | settings)

    with pytest.raises(ValueError, match="No valid checkpoint"):
        guarded(build()).train(resume_from_checkpoint=True)
    unfinished = killed_at(2, guarded(build()))
    changed, again, older = (guarded(build(learning_rate=1e-4)) for _ in range(3))
    changed.train()
    assert "had another learning_rate" in caplog.text
    again.train()
    assert "has finished" in caplog.text
    older.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    # Work that was done without the guard is not thrown away for an older restore point.
    build(max_steps=6).train(resume_from_checkpoint=True)
    later = guarded(build(max_steps=7))
    later.train(resume_from_checkpoint=True)

    assert [each.record.steps[0] for each in (changed, again, older, later)] == [1, 1, 4, 7]
    assert len({run_id(each) for each in (unfinished, changed, again, older, later)}) == 5

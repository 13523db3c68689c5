import math
import threading
from pathlib import Path

import pytest
import torch
from transformers import EarlyStoppingCallback, Trainer

from tests.integrations.transformers.trainers import (
    At,
    command,
    examples,
    fine_tuner,
    guarded,
    history,
    roll_back,
    series,
    weights,
)
from tests.support import wait_for
from trainer_agent.integrations.transformers import guard

pytestmark = pytest.mark.timeout(120)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.rows = examples(count)

    def __iter__(self):
        return iter(self.rows)


class Scaled(Trainer):
    """Multiplies the loss by `factor(self, inputs)`, and remembers each step's data."""

    factor = staticmethod(lambda trainer, inputs: 1)

    def compute_loss(self, model, inputs, *args, **kwargs):
        vars(self).setdefault("seen", []).append((self.state.global_step + 1, inputs["input_ids"].tolist()))
        return super().compute_loss(model, inputs, *args, **kwargs) * self.factor(self, inputs)


class StatefulLoader:
    """An iteration continues where the last one stopped, so only `seek` can rewind it."""

    def __init__(self, batches):
        self.batches, self.index = batches, 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        while True:
            self.index += 1
            yield self.batches[(self.index - 1) % len(self)]

    def seek(self, index):
        self.index = index
        return self


class StatefulTrainer(Trainer):
    def get_train_dataloader(self):
        return StatefulLoader([self.data_collator(examples(50)[start : start + 4]) for start in range(0, 48, 4)])

    def get_resumed_dataloader(self, dataloader, num_batches):
        return dataloader.seek(num_batches)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("max_grad_norm", [1.0, 0.0])
def test_every_step_is_reported_and_training_is_unchanged(collector, model_path, tmp_path, max_grad_norm, caplog):
    settings = {"max_steps": 9, "max_grad_norm": max_grad_norm}
    plain = fine_tuner(model_path, tmp_path / "plain", logging_steps=1, **settings)
    plain.train()
    trainer = guarded(fine_tuner(model_path, tmp_path / "out", logging_steps=500, **settings))
    before = set(vars(trainer))
    trainer.train()

    assert torch.equal(weights(trainer.model), weights(plain.model))
    for name in ("loss", "grad_norm", "learning_rate"):
        assert series(collector, trainer, name) == pytest.approx([row[name] for row in history(plain)[:-1]], rel=1e-6)
    assert max(series(collector, trainer, "grad_norm")) > 1
    assert len(series(collector, trainer, "grad_norm/by_layer/model.layers.1")) == 9
    assert collector.get(trainer.steadyrun.agent.run_id)["state"] == "finished"
    assert not any(hasattr(Trainer, name) for name in set(vars(trainer)) - before), "a wrapper was left behind"
    assert "steadyrun:" not in caplog.text


@pytest.mark.parametrize(
    ("to", "settings"),
    [
        slow(0, {}),
        (4, {"kind": StatefulTrainer}),
        slow(0, {"kind": StatefulTrainer}),
        (8, {"eval_strategy": "steps", "eval_steps": 4}),
        (7, {"eval_strategy": "epoch", "max_steps": -1, "num_train_epochs": 2.3}),
        (4, {"peft": True}),
        slow(8, {"data": Stream(32)}),
        slow(5, {"data": Stream(50)}),
        slow(14, {"gradient_accumulation_steps": 1}),
        slow(4, {"train_sampling_strategy": "group_by_length"}),
        # Randomness inside a loader's workers does not go back.
        slow(4, {"dataloader_num_workers": 1, "hidden": 0}),
        slow(4, {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "hidden": 0}),
        slow(4, {"bf16": True, "gradient_checkpointing": True, "neftune_noise_alpha": 1.0, "optim": "adafactor"}),
    ],
)
def test_a_rollback_with_no_remedy_replays_the_unguarded_run(collector, model_path, tmp_path, to, settings):
    plain = fine_tuner(model_path, tmp_path / "plain", **settings)
    expected = plain.train()
    trainer = guarded(fine_tuner(model_path, tmp_path / "out", **settings), every=to or 4)
    result = roll_back(trainer, collector, 15, to).train()

    assert trainer.record.ran == plain.record.ran[:15] + plain.record.ran[to:]
    assert torch.equal(weights(trainer.model), weights(plain.model))
    assert history(trainer) == history(plain)
    assert result[:2] == expected[:2]


@pytest.mark.parametrize(("memory_gb", "source"), [(None, "memory"), (0, "disk")])
def test_a_rollback_after_the_last_step_goes_on_training(collector, model_path, tmp_path, caplog, memory_gb, source):
    caplog.set_level("INFO", "steadyrun")
    trainer = roll_back(guarded(fine_tuner(model_path, tmp_path, max_steps=7), memory_gb=memory_gb), collector, 7, 0)
    trainer.train()
    assert f"comes from {source}" in caplog.text
    assert trainer.record.ran[:7] == trainer.record.ran[7:]


def test_a_restore_point_leaves_out_frozen_weights(collector, model_path, tmp_path):
    trainer = guarded(fine_tuner(model_path, tmp_path, peft=True, max_steps=1))
    trainer.train()
    size = collector.get(trainer.steadyrun.agent.run_id, "checkpoints")[0]["size"]
    assert size < (Path(model_path) / "model.safetensors").stat().st_size / 3


def test_a_fine_tune_that_diverges_before_its_first_save_is_rescued(collector, model_path, tmp_path):
    def build(name):
        # A schedule that jumps to a rate that the model cannot take.
        trainer = fine_tuner(
            model_path, tmp_path / name, data=examples(2000), max_steps=70, save_strategy="steps", save_steps=1000
        )
        trainer.create_optimizer()
        trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda n: 1 if n < 40 else 500)
        return trainer

    plain = build("plain")
    plain.train()
    trainer = guarded(build("out"), every=10)
    trainer.train()

    first = trainer.steadyrun.agent.rollbacks[0]
    assert first.to_step <= 40 < first.from_step
    assert trainer.state.global_step == 70
    assert series(collector, trainer, "learning_rate")[-1] < 0.1
    assert trainer.evaluate()["eval_loss"] < 2.4 < 3 < plain.evaluate()["eval_loss"]


def test_remedies_change_the_data_the_rate_and_the_randomness(collector, model_path, tmp_path):
    plain = fine_tuner(model_path, tmp_path / "plain", kind=Scaled, max_steps=21, lr_scheduler_type="constant")
    plain.train()
    trainer = guarded(fine_tuner(model_path, tmp_path / "out", kind=Scaled, max_steps=-1, num_train_epochs=2))
    roll_back(trainer, collector, 10, 4, {"skip_data": 6, "scale_lr": 0.5}).train()

    after = trainer.seen[sum(step <= 10 for step, _ in plain.seen) :]
    assert after == [(step - 6, data) for step, data in plain.seen if 10 < step <= 20]
    schedule = [1e-3 * (1 - step / 14) * (1 if step < 4 else 0.5) for step in range(14)]
    assert series(collector, trainer, "learning_rate") == pytest.approx(schedule)

    trainer = guarded(fine_tuner(model_path, tmp_path / "seed", kind=Scaled, max_steps=7))
    roll_back(trainer, collector, 6, 0, {"reseed": 5}).train()
    assert trainer.seen[:12] == trainer.seen[12:24]
    assert trainer.record.ran[0] != trainer.record.ran[6]


class OwnClipping(Scaled):
    def _clip_grad_norm(self, model):
        return torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)


@pytest.mark.parametrize("kind", [Scaled, OwnClipping])
def test_a_non_finite_update_is_skipped_and_its_loss_is_not_hidden(collector, model_path, tmp_path, kind):
    trainer = guarded(fine_tuner(model_path, tmp_path, kind=kind, max_steps=5, weight_decay=0.1))
    trainer.factor = lambda trainer, _: math.nan if trainer.state.global_step == 2 else 1
    trainer.train()
    sums = [total for *_, total in trainer.record.ran]
    assert sums[1] == sums[2] != sums[3]
    assert series(collector, trainer, "update_skipped") == [0, 0, 1, 0, 0]
    assert series(collector, trainer, "loss")[2] == "NaN"
    assert series(collector, trainer, "learning_rate")[:2] == pytest.approx([1e-3, 8e-4])


@pytest.mark.slow
def test_a_loss_scaler_is_restored_and_its_overflows_are_no_incident(collector, model_path, tmp_path):
    def build(name):
        trainer = fine_tuner(model_path, tmp_path / name, max_steps=12)
        # Accelerate sets this up only for a GPU.
        accelerator = trainer.accelerator
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, growth_interval=2)
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(trainer.optimizer.optimizer)
        return trainer

    plain = build("plain")
    plain.train()
    trainer = roll_back(guarded(build("out")), collector, 11, 4)
    trainer.train()
    assert trainer.record.ran == plain.record.ran[:11] + plain.record.ran[4:]
    assert 0 < len(series(collector, trainer, "grad_norm")) < len(series(collector, trainer, "loss_scale")) == 12
    assert collector.get(trainer.steadyrun.agent.run_id, "incidents") == []


@pytest.mark.parametrize("every", [4, None])
def test_pause_resume_and_stop(collector, model_path, tmp_path, every):
    paused_at = []

    def resume():
        run_id = trainer.steadyrun.agent.run_id
        wait_for(lambda: collector.get(run_id)["state"] == "paused")
        paused_at.append(trainer.state.global_step)
        collector.post(run_id, "resume")

    trainer = guarded(fine_tuner(model_path, tmp_path), every=every)
    command(command(trainer, collector, 2, "pause"), collector, 5, "stop")
    trainer.add_callback(At(2, threading.Thread(target=resume, daemon=True).start))
    assert trainer.train().global_step == 5
    assert paused_at == [2]
    assert collector.get(trainer.steadyrun.agent.run_id)["state"] == "stopped"
    assert (tmp_path / "_steadyrun").exists() == bool(every)


@pytest.mark.slow
def test_early_stopping_goes_back_with_a_rollback_and_still_ends_the_run(collector, model_path, tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    trainer = guarded(fine_tuner(model_path, tmp_path, **settings))
    trainer.add_callback(EarlyStoppingCallback(4, early_stopping_threshold=100))
    roll_back(trainer, collector, 7, 0).train()
    assert trainer.record.steps == [*range(1, 8), *range(1, 11)]
    assert collector.series(trainer.steadyrun.agent.run_id, "eval_loss")["steps"] == [2, 4, 6, 8, 10]


def test_mistakes_are_refused_before_training(model_path, tmp_path):
    trainer = fine_tuner(model_path, tmp_path)
    with pytest.raises(TypeError, match="on_critcal"):
        guard(trainer, on_critcal="pause")
    with pytest.raises(ValueError, match="every"):
        guard(trainer, every=0)
    with pytest.raises(ValueError, match="memory_gb"):
        guard(trainer, memory_gb=-1)
    with pytest.raises(TypeError, match="Trainer"):
        guard(trainer.model)

import sys

import pytest
import torch
import transformers
import trl
from transformers import Trainer
from transformers.distributed import DistributedConfig

from tests.integrations.transformers.trainers import fine_tuner, grpo, guarded, series, weights
from trainer_agent.integrations.transformers.state import Trainable, saved_objects
from trainer_agent.integrations.transformers.support import Support
from trainer_agent.recovery.torch_state import TorchState

pytestmark = pytest.mark.timeout(120)


def messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "steadyrun"]


class OwnLoop(Trainer):
    """Bypasses the private hooks, as another version might."""

    def _inner_training_loop(self, **_):
        def event(name):
            self.control = getattr(self.callback_handler, name)(self.args, self.state, self.control)

        self.create_optimizer()
        self.state.max_steps, self.current_gradient_accumulation_steps = 3, 1
        event("on_train_begin")
        for batch in self.get_train_dataloader():
            event("on_step_begin")
            self.training_step(self.model, batch)
            self.accelerator.clip_grad_norm_(self.model.parameters(), self.args.max_grad_norm)
            self.optimizer.step()
            self.model.zero_grad()
            self.state.global_step += 1
            event("on_step_end")
            if self.control.should_training_stop:
                break
        event("on_train_end")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"kind": OwnLoop}, "Trainer._run_epoch is missing"), ({"auto_find_batch_size": True}, "a search for")],
)
def test_without_rollback_the_run_is_still_watched(collector, model_path, tmp_path, caplog, settings, reason):
    plain = fine_tuner(model_path, tmp_path / "plain", max_steps=3, **settings)
    plain.train()
    trainer = guarded(fine_tuner(model_path, tmp_path / "out", max_steps=3, **settings))
    trainer.train()
    [message] = messages(caplog)
    assert "On: loss, gradient norm, skipping non-finite updates, pause and stop." in message
    assert f"Off: restore points and rollback, because {reason}" in message
    assert torch.equal(weights(trainer.model), weights(plain.model))
    assert len(series(collector, trainer, "grad_norm")) == len(series(collector, trainer, "loss")) == 3
    assert collector.get(trainer.steadyrun.agent.run_id, "checkpoints") == []


def test_a_new_version_is_named_and_guarded(collector, model_path, tmp_path, caplog, monkeypatch):
    trainer = guarded(fine_tuner(model_path, tmp_path, max_steps=1))
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "9.0.0")
    trainer.train()
    [message] = messages(caplog)
    assert "this is 9.0.0. On: loss" in message
    assert "Off" not in message
    assert collector.get(trainer.steadyrun.agent.run_id, "checkpoints")


def test_deepspeed_is_told_what_it_does_not_get(model_path, tmp_path):
    trainer = fine_tuner(model_path, tmp_path)
    trainer.is_deepspeed_enabled = True
    assert Support.of(trainer, None).message(trainer, restoring=True) == (
        "On: loss, gradient norm, pause and stop. Off: skipping non-finite updates, restore points and rollback, "
        "because DeepSpeed makes the updates and holds their state. Training goes on."
    )


class OwnLoss(trl.GRPOTrainer):
    def compute_loss(self, model, inputs, **_):
        return model(input_ids=inputs["completion_ids"], labels=inputs["completion_ids"]).loss


class OtherBatch(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs | {"advantages": inputs.pop("scores")})

    def _prepare_inputs(self, batch):
        inputs = dict(super()._prepare_inputs(batch))
        inputs["scores"] = inputs.pop("advantages")
        return inputs


@pytest.mark.parametrize(("kind", "words"), [(OwnLoss, "Off: policy ratio"), (OtherBatch, "are not watched")])
def test_a_loss_that_cannot_be_read_costs_one_message(collector, model_path, tmp_path, caplog, kind, words):
    trainer = guarded(grpo(model_path, tmp_path, kind=kind, max_steps=2))
    trainer.train()
    [message] = messages(caplog)
    assert words in message
    assert len(series(collector, trainer, "reward")) == 2


def test_training_goes_on_without_a_collector(model_path, tmp_path):
    trainer = guarded(fine_tuner(model_path, tmp_path, max_steps=5))
    assert trainer.train().global_step == 5
    assert len(list(tmp_path.glob("_steadyrun/run-1/step-*"))) == 2


class MergingTrainer(Trainer):
    """Merges its adapter in place to sync vLLM."""

    use_vllm = True

    def sync_weights(self):
        self.model.merge_adapter()


class NonMergingTrainer(Trainer):
    use_vllm = True


@pytest.mark.parametrize("version", [transformers.__version__, "9.0.0"])
@pytest.mark.parametrize("kind", [MergingTrainer, NonMergingTrainer])
def test_what_lora_saves_depends_on_the_weight_sync_and_not_the_version(
    model_path, tmp_path, monkeypatch, kind, version
):
    trainer = fine_tuner(model_path, tmp_path, kind=kind, peft=True)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    support = Support.of(trainer, None)
    saved_names = saved_objects(trainer, support)["model"].state_dict()
    saves_base_weights = any("lora_" not in name for name in saved_names)
    announced = "Off: saving only the adapter" in (support.message(trainer, restoring=True) or "")
    assert saves_base_weights == announced == (kind is MergingTrainer)


def test_a_lora_restore_point_that_holds_the_whole_model_loads(model_path, tmp_path):
    model = fine_tuner(model_path, tmp_path, peft=True).model
    expected = weights(model)
    TorchState({"model": model}).save(tmp_path).result()
    for parameter in model.parameters():
        parameter.data.add_(1)
    TorchState({"model": Trainable(model)}).load(tmp_path)
    assert torch.equal(weights(model), expected)


@pytest.mark.parametrize(
    ("sizes", "restorable"),
    [({"fsdp_size": 2, "dp_replicate_size": 2}, True), ({"tp_size": 2}, False), ({"pp_size": 2}, False)],
)
def test_only_model_parallelism_in_a_distributed_config_turns_rollback_off(model_path, tmp_path, sizes, restorable):
    trainer = fine_tuner(model_path, tmp_path)
    trainer.model.config.distributed_config = DistributedConfig(**sizes)
    assert (Support.of(trainer, None).no_restore is None) == restorable

"""TRL's AsyncGRPOTrainer with its own queue reader, batcher and metrics, but no vLLM server or GPU kernels."""

import queue
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.trainer import async_grpo_trainer

from tests.integrations.transformers.trainers import PROBLEMS, QUIET, command, digits, guarded, recorded, series


def make_sample(index):
    token_count = 6
    return async_grpo_trainer.RolloutSample(
        prompt=[],
        completion=[],
        input_ids=(np.arange(token_count) + index) % 10,
        completion_mask=np.array([0, 0, 1, 1, 1, 1]),
        old_log_probs=np.zeros(token_count, dtype=np.float32),
        sampling_mask=np.zeros(0, dtype=np.int64),
        sampling_mask_counts=np.zeros(token_count, dtype=np.int64),
        sampler_ids=np.zeros((token_count, 0), dtype=np.int64),
        sampler_log_probs=np.zeros((token_count, 0), dtype=np.float32),
        advantage=1.0,
        model_version=0,
        group_id=index,
        metrics={"reward": index / 100},
    )


class RolloutWorker:
    """Has all its rollouts ready in its queue."""

    def __init__(self, *_, **__):
        self.rollout_buffer, self.metrics_queue = queue.Queue(), queue.Queue()
        self.token_allowance, self._loop_kwargs = SimpleNamespace(value=0), {}
        self.start = self.stop = self.check_health = lambda *_: None
        for index in range(100):
            self.rollout_buffer.put(make_sample(index))


class CpuTrainer(trl.AsyncGRPOTrainer):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.model.set_attn_implementation("eager")

    def _sync_weight_merged(self, start_time):
        return start_time, start_time, start_time

    def compute_loss(self, model, inputs, **_):
        self._step_forward_tokens += inputs["input_ids"].numel()
        self._last_forward_time_s = 0.0
        return model.model(input_ids=inputs["input_ids"]).last_hidden_state.mean()


def test_it_is_watched_and_stopped_and_promised_no_rollback(collector, model_path, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(async_grpo_trainer, "AsyncRolloutWorker", RolloutWorker)
    for name in ("get_peak_flops_per_device", "WeightTransferClient"):
        monkeypatch.setattr(async_grpo_trainer, name, lambda *_, **__: None)
    settings = {"max_steps": 6, "logging_steps": 1, "save_strategy": "no", "token_budget": 12, "max_staleness": 100}
    trainer = CpuTrainer(
        model=AutoModelForCausalLM.from_pretrained(model_path),
        processing_class=AutoTokenizer.from_pretrained(model_path),
        reward_funcs=digits,
        args=trl.AsyncGRPOConfig(str(tmp_path), **QUIET | settings),
        train_dataset=datasets.Dataset.from_list(PROBLEMS[:8]),
    )
    command(guarded(recorded(trainer)), collector, 4, "stop").train()

    (message,) = [message for message in caplog.messages if "Off:" in message]
    assert "Off: restore points and rollback, because CpuTrainer queues rollouts from weights" in message
    run_id = trainer.steadyrun.agent.run_id
    assert (collector.get(run_id)["state"], collector.get(run_id, "checkpoints")) == ("stopped", [])
    assert collector.post(run_id, "rollback").is_client_error
    log = trainer.state.log_history[:4]
    for name in ("reward", "perf/fwd_bwd_forwarded_tokens_per_s"):
        assert series(collector, trainer, name) == pytest.approx([row[name] for row in log])

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer_agent.rl.batches import Episode, plan_updates
from trainer_agent.rl.cluster import LocalCluster
from trainer_agent.rl.faults import Effects
from trainer_agent.rl.loop import learning_rate, prepare, train
from trainer_agent.rl.rollout import Rollouts
from trainer_agent.rl.weights import checksum


def collect(config, reward=None):
    data, default = prepare(config)
    rollouts = Rollouts(config, data, reward or default, LocalCluster(config, guarded=False))
    return rollouts.collect(0, np.random.default_rng(0), Effects())


@pytest.mark.parametrize("name", ["grpo", "dapo", "gspo", "cispo"])
def test_micro_batches_chunks_and_recomputation_leave_the_update_alone(make_config, name):
    settings = {"steps": 1, "algorithm": {"name": name, "updates": 2, "epochs": 2, "kl_coefficient": 0.1}}
    small = {"optimizer.micro_batch_tokens": 70, "model.logprob_chunk": 9, "model.activation_checkpointing": True}
    whole, pieces = (train(make_config(settings | extra)).history[0] for extra in ({}, small))
    assert len(whole.grad_norms) == 4
    assert pieces.grad_norms == pytest.approx(whole.grad_norms, rel=1e-3)
    assert (pieces.loss, pieces.entropy) == pytest.approx((whole.loss, whole.entropy), abs=1e-5)


def test_ranks_get_every_episode_once_in_equally_many_micro_batches(make_config):
    episodes = [Episode([1], [2] * length, [0.0] * length, 0.0) for length in range(1, 24)]
    config = make_config({"algorithm.updates": 2, "algorithm.average": "token", "optimizer.micro_batch_tokens": 30})
    plans = plan_updates(episodes, config, 3, np.random.default_rng(0))
    dealt = []
    for shares in zip(*plans, strict=True):
        assert len({len(share.micro_batches) for share in shares}) == 1
        batches = [batch for share in shares for batch in share.micro_batches if batch]
        assert all(len(batch) * max(map(len, batch)) <= 30 for batch in batches)
        assert shares[0].count == sum(len(episode.response) for batch in batches for episode in batch)
        dealt += [episode for batch in batches for episode in batch]
    assert sorted(dealt, key=len) == episodes


def test_dynamic_sampling_replaces_uniform_groups(make_config):
    config = make_config({"algorithm.name": "dapo", "rollout.group_size": 2})
    rollout = collect(config)
    assert len(rollout.episodes) == 16 < rollout.rewards.size
    assert all(episode.advantage for episode in rollout.episodes)
    hopeless = collect(config, lambda *_: 0.0)
    assert (len(hopeless.episodes), len(hopeless.rewards)) == (16, 10 * 8)


def test_overlong_responses_are_penalised(make_config):
    config = make_config({"algorithm.overlong_tokens": 3, "rollout.temperature": 4, "rollout.prompts": 1})
    episodes = sorted(collect(config, lambda *_: 1.0).episodes, key=len)
    assert episodes[0].advantage > 0 > episodes[-1].advantage


def test_schedule(make_config):
    config = make_config({"steps": 6, "optimizer": {"lr": 1.0, "warmup_steps": 2, "schedule": "linear"}})
    assert [learning_rate(config, step) for step in range(1, 7)] == [0.5, 1, 1, 0.75, 0.5, 0.25]


def test_evaluation_leaves_training_alone_and_both_engines_agree(make_config):
    plain = train(make_config())
    for engine in ("trainer", "sampler"):
        result = train(make_config({"evaluation.every": 2, "evaluation.engine": engine, "data.reward_threads": 3}))
        assert [report.score is not None for report in result.history] == [False, True, False, True]
        assert (result.checksum, result.score) == (plain.checksum, plain.score)


def test_bfloat16_trains_with_a_verified_sampler(make_config):
    config = make_config({"model.precision": "bfloat16", "model.fp32_head": True, "sampler.verify_every": 1})
    assert train(config).score > 0.1


def test_the_export_is_the_trained_model_and_overwrites_nothing(make_config):
    first, second = (train(make_config({"export": True, "seed": seed})) for seed in (0, 1))
    assert (first.exported.name, second.exported.name) == ("model-4", "model-4-2")
    model = AutoModelForCausalLM.from_pretrained(first.exported)
    assert checksum(model.parameters()) == first.checksum != second.checksum
    prompt = AutoTokenizer.from_pretrained(first.exported)("123+10=", return_tensors="pt").input_ids
    assert torch.equal(model.generate(prompt, max_new_tokens=9)[0, -1], torch.tensor(model.config.eos_token_id))

"""Losses and their gradients against verl's and TRL's own code. `make test-peers` runs them."""

import numpy as np
import pytest
import torch

from trainer_agent.rl.config import AlgorithmConfig
from trainer_agent.rl.losses import group_advantages, policy_loss

pytestmark = pytest.mark.peers

CORRECTIONS = ["none", "token-truncate", "token-mask", "sequence-truncate", "sequence-mask"]


def tensors(name, seed):
    """Ratios wide enough to cross every bound of the algorithm."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    old = -noise(24, 9).abs()
    return {
        "logprobs": (old + noise(24, 9) * (1e-3 if name == "gspo" else 1.0)).requires_grad_(),
        "old_logprobs": old,
        "sampler_logprobs": old + noise(24, 9) * 0.5,
        "reference_logprobs": old + noise(24, 9) * 0.3,
        "advantages": noise(24),
        "mask": torch.arange(9) < torch.randint(1, 10, (24, 1), generator=generator),
    }


def assert_agrees(config, batch, theirs):
    reference = batch["reference_logprobs"] if config.kl_coefficient else None
    count = batch["mask"].sum() if config.average == "token" else len(batch["mask"])
    ours = policy_loss(config, **batch | {"reference_logprobs": reference}) / count
    (our_gradient,) = torch.autograd.grad(ours, batch["logprobs"])
    (their_gradient,) = torch.autograd.grad(theirs, batch["logprobs"])
    assert their_gradient.abs().max() > 1e-3
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-8)
    torch.testing.assert_close(our_gradient, their_gradient, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("correction", CORRECTIONS)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("grpo", {"dual_clip": 3}),
        ("dapo", {"dual_clip": 10}),
        ("gspo", {}),
        ("cispo", {}),
        ("cispo", {"clip_low": 0.2}),
    ],
)
def test_verl(name, options, correction, seed):
    from verl.trainer.ppo import core_algos
    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
    from verl.workers.config import ActorConfig

    masked = correction.endswith("mask")
    config = AlgorithmConfig(name=name, correction=correction, correction_bounds=(0.5 * masked, 2), **options)
    batch = tensors(name, seed)
    weights = None
    if correction != "none":
        gap = batch["old_logprobs"] - batch["sampler_logprobs"]
        level = correction.split("-")[0]
        weights, _ = compute_rollout_correction_weights(gap, batch["mask"].double(), level, "0.5_2" if masked else 2.0)
    actor = ActorConfig(
        strategy="fsdp",
        rollout_n=1,
        ppo_micro_batch_size_per_gpu=1,
        clip_ratio_low=config.clip_low,
        clip_ratio_high=config.clip_high,
        clip_ratio_c=config.dual_clip or 3.0,
    )
    theirs, _ = core_algos.get_policy_loss_fn(name if name in ("gspo", "cispo") else "vanilla")(
        old_log_prob=batch["old_logprobs"],
        log_prob=batch["logprobs"],
        advantages=batch["advantages"][:, None].expand(-1, 9),
        response_mask=batch["mask"],
        loss_agg_mode="token-mean" if config.average == "token" else "seq-mean-token-mean",
        config=actor,
        rollout_is_weights=weights,
    )
    assert_agrees(config, batch, theirs)


@pytest.mark.parametrize("scale", [True, False])
def test_verl_advantages(scale):
    from verl.trainer.ppo import core_algos

    rewards = np.random.default_rng(0).integers(0, 3, (16, 4)).astype(float)
    rewards[0] = 1
    theirs, _ = core_algos.compute_grpo_outcome_advantage(
        torch.tensor(rewards).reshape(-1, 1), torch.ones(64, 1), np.arange(64) // 4, norm_adv_by_std_in_grpo=scale
    )
    np.testing.assert_allclose(group_advantages(rewards, scale), theirs.reshape(16, 4), atol=1e-6)


@pytest.fixture(scope="module")
def trl_trainer(tmp_path_factory):
    import trl
    from datasets import Dataset

    from trainer_agent.rl.tiny import ensure_tiny_model

    folder = tmp_path_factory.mktemp("trl")
    ensure_tiny_model(folder / "model", 0)
    options = {"use_cpu": True, "bf16": False, "report_to": [], "use_bias_correction_kl": False}
    return trl.GRPOTrainer(
        model=str(folder / "model"),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=trl.GRPOConfig(output_dir=str(folder), **options),
        train_dataset=Dataset.from_list([{"prompt": "1+1="}] * 8),
    )


@pytest.mark.parametrize("kl", [0, 0.1])
@pytest.mark.parametrize(
    ("name", "correction"),
    [
        (name, correction)
        for name in ("grpo", "dapo", "gspo", "cispo")
        for correction in CORRECTIONS
        # Here TRL spreads a token's weight over its sequence's gradient. We follow verl, which keeps it on the token.
        if not (name == "gspo" and correction.startswith("token"))
    ],
)
def test_trl(trl_trainer, monkeypatch, name, correction, kl):
    config = AlgorithmConfig(name=name, correction=correction, correction_bounds=(0.5, 2), kl_coefficient=kl)
    batch = tensors(name, 0)
    mask = batch["mask"].long()
    settings = {
        "loss_type": "grpo" if name == "gspo" else name,
        "importance_sampling_level": "sequence" if name == "gspo" else "token",
        "epsilon_low": config.clip_low,
        # TRL's CISPO takes the cap itself.
        "epsilon_high": config.bounds[1] if name == "cispo" else config.clip_high,
        "beta": kl,
        "use_vllm": correction != "none",
        "vllm_importance_sampling_correction": True,
        "vllm_importance_sampling_mode": correction.replace("-", "_"),
        "vllm_importance_sampling_clip_min": 0.5,
        "vllm_importance_sampling_clip_max": 2.0,
        "_get_per_token_logps_and_entropies": lambda *_, **__: (batch["logprobs"], torch.zeros(24, 9), None),
    }
    for key, value in settings.items():
        monkeypatch.setattr(trl_trainer, key, value)
    trl_trainer.model.eval()
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask) | {
        "advantages": batch["advantages"],
        "old_per_token_logps": batch["old_logprobs"],
        "sampling_per_token_logps": batch["sampler_logprobs"],
        "ref_per_token_logps": batch["reference_logprobs"],
        "num_items_in_batch": mask.sum(),
    }
    assert_agrees(config, batch, trl_trainer._compute_loss(trl_trainer.model, inputs))

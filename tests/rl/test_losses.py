import math

import numpy as np
import pytest
import torch

from trainer_agent.rl.config import AlgorithmConfig
from trainer_agent.rl.losses import correction_weights, group_advantages, policy_loss


def gradient(config, log_ratios, advantages, padding=0.0):
    """Of the loss by each logprob, for rows of one token and one of padding."""

    def padded(values):
        return torch.stack([values, torch.full_like(values, padding)], dim=1)

    old = padded(torch.full_like(log_ratios, -3.0))
    logprobs = padded(log_ratios - 3).requires_grad_()
    mask = torch.tensor([True, False]).expand_as(old)
    others = {
        "old_logprobs": old,
        "sampler_logprobs": old,
        "reference_logprobs": old if config.kl_coefficient else None,
    }
    policy_loss(config, logprobs=logprobs, **others, advantages=advantages, mask=mask).backward()
    return logprobs.grad


RATIOS = torch.tensor([0.5, 1.1, 8.0] * 2)
ADVANTAGES = torch.tensor([1.0] * 3 + [-1.0] * 3)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"name": "grpo"}, [-0.5, -1.1, 0, 0, 1.1, 8]),
        ({"name": "grpo", "dual_clip": 3}, [-0.5, -1.1, 0, 0, 1.1, 0]),
        ({"name": "gspo"}, [-0.5, 0, 0, 0, 1.1, 8]),
        ({"name": "cispo"}, [-0.5, -1.1, -5, 0.5, 1.1, 5]),
        ({"name": "cispo", "clip_low": 0.2, "clip_high": 0.2}, [-0.8, -1.1, -1.2, 0.8, 1.1, 1.2]),
        # With the mask and no cap, CISPO is PPO again.
        ({"name": "cispo", "clip_high": 99, "unified_mask": (0.2, 0.2)}, [-0.5, -1.1, 0, 0, 1.1, 8]),
    ],
)
def test_worked_gradients(options, expected):
    assert gradient(AlgorithmConfig(**options), RATIOS.log(), ADVANTAGES)[:, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["grpo", "dapo", "gspo", "cispo"])
def test_nan_under_the_mask_changes_nothing(name):
    config = AlgorithmConfig(name=name, correction="sequence-truncate", kl_coefficient=0.1)
    assert torch.equal(*(gradient(config, RATIOS.log(), ADVANTAGES, padding) for padding in (0.0, math.nan)))


@pytest.mark.parametrize(
    ("correction", "expected"),
    [
        ("token-truncate", [0.5, 2, 1.5, 1]),
        ("token-mask", [0, 0, 1.5, 1]),
        ("sequence-truncate", [0.5, 1.5]),
        ("sequence-mask", [0, 1.5]),
    ],
)
def test_corrections(correction, expected):
    config = AlgorithmConfig(correction=correction, correction_bounds=(0.5, 2))
    weights = correction_weights(config, torch.tensor([[0.1, 4.0], [1.5, 1.0]]).log())
    assert weights.flatten().tolist() == pytest.approx(expected)


def test_unscored_and_uniform_rewards_give_no_advantage():
    rewards = np.array([[1, 0, math.nan], [1, 1, 1], [1, math.nan, math.nan], [math.nan] * 3])
    expected = [[0.5**0.5, -(0.5**0.5), 0]] + [[0, 0, 0]] * 3
    np.testing.assert_allclose(group_advantages(rewards, scale=True), expected, atol=1e-5)

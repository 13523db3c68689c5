"""Advantages and policy losses: pure functions of tensors shaped [sequences, tokens]."""

import numpy as np
import torch
from torch import Tensor

from trainer_agent.rl.config import AlgorithmConfig

# Log ratios are clamped to this before exp, so that an outlier cannot overflow to infinity.
MAX_LOG_RATIO = 20.0


def group_advantages(rewards: np.ndarray, scale: bool) -> np.ndarray:
    """Each reward of [groups, samples] against its group. A NaN means "not scored" and gets no advantage."""
    scored = np.ma.masked_invalid(rewards)
    advantages = scored - scored.mean(axis=1, keepdims=True)
    if scale:
        advantages = advantages / (scored.std(axis=1, ddof=1, keepdims=True) + 1e-6)
    return advantages.filled(0.0)


def policy_loss(
    config: AlgorithmConfig,
    *,
    logprobs: Tensor,
    old_logprobs: Tensor,
    sampler_logprobs: Tensor,
    reference_logprobs: Tensor | None,
    advantages: Tensor,
    mask: Tensor,
) -> Tensor:
    """The loss summed over tokens, or over sequences' means. Divide by the whole update's count of them."""
    lengths = mask.sum(dim=1, keepdim=True).clamp(min=1)
    logprobs = logprobs.where(mask, 0.0)
    log_ratio = logprobs - old_logprobs.where(mask, 0.0)
    if config.name == "gspo":
        # The sequence's ratio, but each token's own gradient, so that token-level corrections weigh the right token.
        log_ratio = (log_ratio.sum(dim=1, keepdim=True) / lengths).detach() + (logprobs - logprobs.detach())
    ratio = _exp(log_ratio)
    advantages = advantages[:, None]

    if config.name == "cispo":
        losses = -_cispo_weights(config, ratio.detach(), advantages) * advantages * logprobs
    else:
        losses = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(*config.bounds))
        if config.dual_clip:
            losses = torch.where(advantages < 0, torch.minimum(losses, -advantages * config.dual_clip), losses)
    if config.correction != "none":
        mismatch = (old_logprobs - sampler_logprobs).where(mask, 0.0).nan_to_num()
        losses = losses * correction_weights(config, mismatch)
    if reference_logprobs is not None:
        gap = (reference_logprobs.where(mask, 0.0) - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        losses = losses + config.kl_coefficient * (gap.expm1() - gap)

    losses = losses.where(mask, 0.0)
    return (losses if config.average == "token" else losses / lengths).sum()


def correction_weights(config: AlgorithmConfig, gap: Tensor) -> Tensor:
    """Importance weights that correct for sampling from the sampler's distribution; `gap` is old - sampler."""
    level, method = config.correction.split("-")
    weights = _exp(gap.sum(dim=1, keepdim=True) if level == "sequence" else gap)
    low, high = config.correction_bounds
    if method == "truncate":
        return weights.clamp(low, high)
    return weights.where((weights >= low) & (weights <= high), 0.0)


def _cispo_weights(config: AlgorithmConfig, ratio: Tensor, advantages: Tensor) -> Tensor:
    weights = ratio.clamp(*config.bounds)
    if config.unified_mask is None:
        return weights
    low, high = config.unified_mask
    outside = ((advantages > 0) & (ratio > 1 + high)) | ((advantages < 0) & (ratio < 1 - low))
    return weights.masked_fill(outside, 0.0)


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()

"""The signals written out plainly in float64, and batches to try them on."""

import math

import numpy as np
import pytest
import torch

from trainer_agent.probe import Probe, summarise
from trainer_agent.protocol import HISTOGRAM_EDGES, HISTOGRAM_SIZE


def batch(sequences=12, width=200, gap=0.05, seed=0, dtype=torch.float32):
    """Responses of uneven length behind prompts of uneven length, with a hole in each, and NaN under the mask."""
    rng = torch.Generator().manual_seed(seed)
    shape, columns = (sequences, width), torch.arange(width)
    sampler = -3 * torch.empty(shape).exponential_(generator=rng)
    old = (sampler + gap * torch.randn(shape, generator=rng)).clamp(max=0)
    current = old + gap * 4 * torch.randn(shape, generator=rng)
    start = torch.randint(0, width // 4 + 1, (sequences, 1), generator=rng)
    end = torch.randint(width // 2, width + 1, (sequences, 1), generator=rng)
    mask = (columns >= start) & (columns < end) & (columns != width // 3)
    logprobs = {"sampler": sampler, "old": old, "current": current}
    return {name: values.masked_fill(~mask, math.nan).to(dtype) for name, values in logprobs.items()} | {
        "mask": mask,
        "advantages": torch.randint(-1, 2, (sequences,), generator=rng).float(),
        "rewards": torch.randint(0, 2, (sequences,), generator=rng).float(),
        "groups": torch.arange(sequences) % max(sequences // 2, 1),
    }


def rows(data, selection):
    return {name: values[selection] for name, values in data.items()}


def observe(probe, data, algorithm="grpo", clip=(0.8, 1.28)):
    shared = {"old_logprobs": data["old"], "mask": data["mask"]}
    probe.observe_rollout(sampler_logprobs=data["sampler"], rewards=data["rewards"], groups=data["groups"], **shared)
    probe.observe_update(
        logprobs=data["current"], advantages=data["advantages"], clip=clip, algorithm=algorithm, **shared
    )
    return probe


def summary_of(data, **options):
    return summarise([observe(Probe(), data, **options).drain()])


def histogram(values):
    values = np.asarray(values)
    bins = np.where(
        values > 0, np.searchsorted(HISTOGRAM_EDGES, values, "right"), np.searchsorted(HISTOGRAM_EDGES, values, "left")
    )
    return np.bincount(bins, minlength=HISTOGRAM_SIZE).tolist()


def k3(x):
    return torch.expm1(x) - x


def expected_values(data, algorithm="grpo", clip=(0.8, 1.28)):
    mask = data["mask"]
    sampler, old, current = (data[name].double() for name in ("sampler", "old", "current"))
    d, u = (old - sampler)[mask], (current - old)[mask]
    p, q = old[mask].exp(), sampler[mask].exp()
    middle = torch.log((p + q) / 2)
    pairs = mask[:, 1:] & mask[:, :-1]

    judged = u
    if algorithm == "gspo":
        judged = (current - old).nanmean(1, keepdim=True).expand_as(old)[mask]
    advantages = data["advantages"].reshape(len(old), -1).expand_as(old)[mask]
    low = (judged.exp() < clip[0]) & ((advantages < 0) | (algorithm == "cispo"))
    high = (judged.exp() > clip[1]) & ((advantages > 0) | (algorithm == "cispo"))

    rewards = data["rewards"].double()
    groups = [rewards[data["groups"] == group] for group in data["groups"].unique()]
    values = {
        "policy/kl": -u.mean(),
        "policy/kl_k3": k3(u).mean(),
        "policy/ess": u.exp().mean() ** 2 / (2 * u).exp().mean(),
        "policy/clip_low": low.double().mean(),
        "policy/clip_high": high.double().mean(),
        "policy/clip_fraction": (low | high).double().mean(),
        "policy/bound_low": clip[0],
        "policy/bound_high": clip[1],
        "policy/log_ratio_min": u.min(),
        "policy/log_ratio_max": u.max(),
        "policy/tail_fraction": (u.abs() > math.log(2)).double().mean(),
        "token_mult_prob_error": d.abs().exp().mean(),
        "mismatch/k1": -d.mean(),
        "mismatch/k1_reverse": (d * d.exp()).mean(),
        "mismatch/k3": k3(d).mean(),
        "mismatch/k3_reverse": k3(-d).mean(),
        "mismatch/js": (k3(old[mask] - middle) + k3(sampler[mask] - middle)).mean() / 2,
        "mismatch/abs_mean": d.abs().mean(),
        "mismatch/abs_max": d.abs().max(),
        "mismatch/ratio_mean": d.exp().mean(),
        "mismatch/prob_gap": (p - q).abs().mean(),
        "mismatch/prob_gap_max": (p - q).abs().max(),
        "mismatch/prob_correlation": torch.corrcoef(torch.stack([p, q]))[0, 1],
        "mismatch/abs_mean_shifted": min(
            (old[:, 1:] - sampler[:, :-1])[pairs].abs().mean(), (old[:, :-1] - sampler[:, 1:])[pairs].abs().mean()
        ),
        "mismatch/tail_fraction": (d.abs() > math.log(2)).double().mean(),
        "mismatch/placeholder_fraction": ((sampler[mask] == 0) & (d.abs() > 0.1)).double().mean(),
        "mismatch/non_finite_fraction": 0,
        "reward": rewards.mean(),
        "reward_std": rewards.std(correction=0),
        "reward_zero_variance": np.mean([bool(group.min() == group.max()) for group in groups]),
        "response_length": mask.sum() / mask.any(1).sum(),
        "tokens": mask.sum(),
    }
    families = {
        "position": ((mask.cumsum(1) - 1)[mask], ["0", "16", "128", "1024", "8192", "inf"]),
        "probability": (q.clamp(max=0.999), ["0", "0.01", "0.1", "0.5", "1"]),
    }
    for family, (place, edges) in families.items():
        for index, first in enumerate(edges[:-1]):
            inside = (place >= float(first)) & (place < float(edges[index + 1]))
            if inside.any():
                values[f"mismatch/by_{family}/{first}-{edges[index + 1]}"] = d[inside].abs().mean()
    return {name: float(value) for name, value in values.items()}


def assert_matches(summary, data, rel=2e-4, **options):
    found = {name: value for name, [value] in summary.values.items()}
    assert found == pytest.approx(expected_values(data, **options), rel=rel, abs=0)
    for ratio, (top, bottom) in {"policy": ("current", "old"), "mismatch": ("old", "sampler")}.items():
        log_ratio = (data[top].double() - data[bottom].double()).float()
        assert summary.histograms[f"{ratio}/token"] == histogram(log_ratio[data["mask"]])
        assert summary.histograms[f"{ratio}/sequence"] == histogram(log_ratio.double().nanmean(1)[data["mask"].any(1)])

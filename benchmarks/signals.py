"""The mismatch and ratio signals, from the calls to finished values and histograms, beside verl's own diagnostics.

verl's functions are loaded from its source files, so that both run in one process, in turn, on the same tensors.
"""

import ast
import logging
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.results import Result, Target
from benchmarks.serving import ROOT
from benchmarks.timing import interleave, seconds
from trainer_agent.probe import Probe, summarise

type Batch = dict[str, torch.Tensor]

LOW, HIGH = 0.2, 0.28
# Shapes, and rounds on each of the batches.
SHAPES = {(256, 16384): 2, (1, 16384): 200}
BATCHES = 5


def functions_of(path: Path, **names: Any) -> dict[str, Any]:
    body: list[Any] = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)]
    for node in body:
        node.decorator_list = []
    namespace = {"torch": torch, "logger": logging.getLogger("verl"), **names}
    exec("from __future__ import annotations\n" + ast.unparse(ast.Module(body, [])), namespace)
    return namespace


def verl_diagnostics(package: Path) -> Callable[[Batch], dict[str, float]]:
    functional = SimpleNamespace(**functions_of(package / "utils/torch_functional.py"))
    debug = functions_of(package / "utils/debug/metrics.py")
    correction = functions_of(package / "trainer/ppo/rollout_corr_helper.py", verl_F=functional, SAFETY_BOUND=20.0)
    losses = functions_of(package / "trainer/ppo/core_algos.py", verl_F=functional, AlgoConfig=type(None))
    # verl takes its ratio metrics inside the loss. Reducing the loss itself is training, so it is not charged.
    losses["agg_loss"] = lambda **_: None
    actor = SimpleNamespace(
        clip_ratio=LOW, clip_ratio_low=LOW, clip_ratio_high=HIGH, global_batch_info={}, get=lambda _, default: default
    )

    def diagnose(data: Batch) -> dict[str, float]:
        old, sampler, mask = data["old"], data["sampler"], data["mask"]
        batch = {"rollout_log_probs": sampler, "old_log_probs": old, "response_mask": mask, "responses": mask}
        gaps = debug["calculate_debug_metrics"](SimpleNamespace(batch=batch))
        divergences = correction["compute_offpolicy_metrics"](old, sampler, mask)
        _, ratios = losses["compute_policy_loss_vanilla"](old, data["current"], data["advantages"], mask, config=actor)
        return gaps | divergences | ratios

    return diagnose


def observe(probe: Probe, data: Batch) -> dict[str, list[float]]:
    old, mask = data["old"], data["mask"]
    probe.observe_rollout(sampler_logprobs=data["sampler"], old_logprobs=old, mask=mask)
    probe.observe_update(
        logprobs=data["current"], old_logprobs=old, mask=mask, advantages=data["advantages"], clip=(1 - LOW, 1 + HIGH)
    )
    return summarise([probe.drain()]).values


def make_batch(sequences: int, width: int, device: str) -> Batch:
    """As verl holds one: an int64 mask over responses of half to all of the width, and an advantage a token."""
    sampler = -torch.empty(sequences, width).exponential_()
    old = (sampler + 0.02 * torch.randn_like(sampler)).clamp(max=0)
    mask = (torch.arange(width) < torch.randint(width // 2, width + 1, (sequences, 1))).long()
    current, advantages = old + 0.1 * torch.randn_like(old), torch.randn(sequences, 1) * mask
    data = {"sampler": sampler, "old": old, "current": current, "mask": mask, "advantages": advantages}
    return {name: values.to(device) for name, values in data.items()}


def check_agreement(ours: dict[str, list[float]], theirs: dict[str, float]) -> None:
    shared = {
        "mismatch/k3": "k3_kl",
        "mismatch/prob_gap": "training/rollout_probs_diff_mean",
        "policy/clip_fraction": "actor/pg_clipfrac",
    }
    for name, key in shared.items():
        torch.testing.assert_close(ours[name][0], theirs[key], rtol=0.02, atol=0)


def measure(quick: bool) -> list[Result]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    rivals: dict[str, Callable[[Batch], Any]] = {"ours": partial(observe, Probe())}
    if package := next(ROOT.glob(".venv-peers/lib/*/site-packages/verl"), None):
        rivals["verl"] = verl_diagnostics(package)
    results = []
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        for (sequences, width), rounds in SHAPES.items():
            times: dict[str, list[float]] = {name: [] for name in rivals}
            for _ in range(1 if quick else BATCHES):
                data = make_batch(sequences, width, device)
                answers = [rival(data) for rival in rivals.values()]
                if len(answers) > 1:
                    check_agreement(*answers)
                # Each ends by reading its results, so the wall clock covers the device's work.
                timed = {name: partial(seconds, partial(rival, data)) for name, rival in rivals.items()}
                for name, taken in interleave(timed, rounds).items():
                    times[name] += taken
            medians = {name: statistics.median(taken) for name, taken in times.items()}
            work = f"Mismatch and ratio signals on {sequences} × {width:,} tokens, {device.upper()}"  # noqa: RUF001
            results.append(Result(work, medians.pop("ours"), "s", medians, Target("≤", 0.5, of="verl")))
    return results

import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.signals.reference import batch, observe
from trainer_agent.probe import Probe, summarise

WITHOUT_TORCH = """
import pickle, sys
sys.modules["torch"] = sys.modules["numpy"] = None
from trainer_agent.probe import Probe, summarise
probe = Probe()
probe.observe_gradients(2.0, max_norm=1.0)
probe.observe_rollout(rewards=[1, 0])
values = summarise([probe.drain(), pickle.load(sys.stdin.buffer)]).values
assert values["grad_clipped"] == [1] and values["mismatch/k3"][0] > 0, values
"""


def test_a_driver_needs_neither_torch_nor_numpy():
    from_worker = pickle.dumps(observe(Probe(), batch()).drain())
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], input=from_worker, check=True)


def test_a_drain_resets():
    probe = Probe()
    assert not probe.drain()
    probe.observe_gradients(1.0)
    assert probe.drain()
    assert summarise([probe.drain()]).values == {}


def test_each_update_is_kept_once_and_in_order():
    parts = []
    for probe in (Probe(), Probe()):
        probe.observe_gradients(0.5, max_norm=1.0)
        probe.observe_gradients(torch.tensor(3.0), max_norm=1.0)
        parts.append(probe.drain())
        probe.observe_gradients(math.inf, max_norm=1.0, skipped=torch.tensor(True))
        probe.observe_gradients(np.float32(3.0), max_norm=0.0)
        parts.append(probe.drain())
    assert summarise(parts).values == {
        "grad_norm": [0.5, 3, math.inf, 3],
        "grad_norm_post_clip": [0.5, 1, math.inf, 3],
        "grad_clipped": [0, 1, 1, 0],
        "update_skipped": [0, 0, 1, 0],
    }


@pytest.mark.parametrize("groups", [(2, 2), (["a", "a", "b"], np.array(["b", "c", "c"], dtype=object))])
def test_groups_may_be_split_across_workers(groups):
    first, second = Probe(), Probe()
    first.observe_rollout(rewards=[1, 1, 0], groups=groups[0], truncated=[True, False, False], sampler_version=7)
    second.observe_rollout(
        rewards=torch.tensor([[1.0], [0], [0]]), groups=groups[1], truncated=torch.ones(3), sampler_version=[6, 7, 7]
    )
    assert summarise([first.drain(), second.drain()]).values == {
        "reward": [0.5],
        "reward_std": [0.5],
        "reward_zero_variance": [2 / 3],
        "truncated_fraction": [4 / 6],
        "sampler/version": [6],
    }


def test_a_nan_reward_shows():
    probe = Probe()
    probe.observe_rollout(rewards=[1, math.nan], mask=[[1, 1, 0], [0, 0, 0]])
    values = summarise([probe.drain()]).values
    assert math.isnan(values["reward"][0])
    assert values["response_length"] == values["tokens"] == [2]

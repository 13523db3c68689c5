"""What `state=` takes, other than plain models and optimizers."""

import random

import numpy as np
import pytest
import torch
from transformers.optimization import Adafactor

from tests.agent.training import Operator
from trainer_agent import Agent
from trainer_agent.recovery.torch_state import TorchState

GENERATORS = {
    "Python": lambda: random.Random(0),
    "NumPy": lambda: np.random.default_rng(0),
    "NumPy's legacy": lambda: np.random.RandomState(0),
}


def through_a_rollback(collector, tmp_path, state, work, remedies):
    """What steps 3 to 6 gave before and after a rollback to step 2."""
    results = []
    with Agent("test", wait_for_verdict=True) as agent:
        agent.checkpoints(tmp_path / "ckpt", every=2, state=state)
        operator = Operator(collector, agent)
        for step in agent.steps(6):
            results.append(work(agent))
            if step == 6:
                operator.at(6, "rollback", checkpoint_id=operator.checkpoint(2)["id"], remedies=remedies)
    assert len(results) == 10
    return results[2:6], results[6:]


def test_an_optimizer_with_no_rate_and_wider_moments_than_its_weights_replays_exactly(collector, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8).bfloat16()
    optimizer = Adafactor(model.parameters())

    def work(agent):
        model(torch.randn(4, 8).bfloat16()).square().mean().backward()
        agent.optimizer_step(optimizer, max_norm=1.0)
        optimizer.zero_grad()
        return model.weight.tolist(), optimizer.state[model.weight]["exp_avg_sq_row"].tolist()

    before, after = through_a_rollback(collector, tmp_path, {"model": model, "optimizer": optimizer}, work, [])
    assert before == after


@pytest.mark.parametrize("remedies", [{}, {"reseed": 1}])
@pytest.mark.parametrize("kind", GENERATORS)
def test_generators_go_back_in_place_and_are_reseeded(collector, tmp_path, kind, remedies):
    own, nested = GENERATORS[kind](), GENERATORS[kind]()
    state = {"own": own, "others": {"nested": nested}}
    before, after = through_a_rollback(collector, tmp_path, state, lambda _: (own.random(), nested.random()), remedies)
    assert all(one == other for one, other in before + after)
    assert set(before).isdisjoint(after) if remedies else before == after


def test_a_background_save_does_not_use_the_current_cuda_stream(tmp_path, monkeypatch):
    stream_requests = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: stream_requests.append(True))
    TorchState({"model": torch.nn.Linear(2, 2)}).save(tmp_path).result()
    assert stream_requests == []
    assert list(tmp_path.glob("*.distcp"))

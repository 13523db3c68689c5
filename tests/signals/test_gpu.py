import warnings
from contextlib import contextmanager

import pytest
import torch

from tests.signals.reference import assert_matches, batch, observe
from trainer_agent.probe import Probe, summarise

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@contextmanager
def sync_debug(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("algorithm", ["grpo", "gspo", "cispo"])
@pytest.mark.parametrize("shape", [(16, 8), (300, 16384)])
def test_observing_and_draining_never_wait(shape, algorithm):
    data, probe = batch(*shape), Probe()
    on_device = {name: values.cuda() for name, values in data.items()}
    with sync_debug("error"):
        part = observe(probe, on_device | {"advantages": data["advantages"]}, algorithm=algorithm).drain()
        probe.observe_gradients(on_device["rewards"].sum(), max_norm=1.0)
        assert probe.drain()
    assert_matches(summarise([part]), data, rel=1e-3, algorithm=algorithm)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("clipping", [{"max_norm": 0.1}, {"clip_value": 0.1}, {}])
def test_an_update_waits_once(clipping, scaled):
    model, scaler = torch.nn.Linear(8, 1).cuda(), torch.amp.GradScaler(enabled=scaled)
    optimizer = torch.optim.SGD(model.parameters())
    scaler.scale(model(torch.ones(8, device="cuda"))).backward()
    with sync_debug("warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Probe(model).optimizer_step(optimizer, scaler=scaler, **clipping)
    assert sum("synchronizing CUDA operation" in str(warning.message) for warning in caught) == 1

import copy
import math

import pytest
import torch
from torch import nn

from trainer_agent.probe import Probe, summarise
from trainer_agent.signals.layers import MAX_LAYERS, layer_names


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 3)).to(dtype)


def backward(model, seed, scaler=None):
    inputs = torch.randn(4, 5, generator=torch.Generator().manual_seed(seed))
    loss = model(inputs.to(model[0].weight.dtype)).float().square().sum() * 4.0 ** (seed % 4 - 3)
    model.zero_grad()
    (scaler.scale(loss) if scaler else loss).backward()


def norm_of(module):
    return torch.cat([parameter.grad.double().flatten() for parameter in module.parameters()]).norm().item()


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("with_model", [True, False])
@pytest.mark.parametrize("clipping", [{"max_norm": 1.0}, {"clip_value": 0.5}, {}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_is_bit_identical(dtype, clipping, with_model, scaled):
    ours, theirs = network(dtype), network(dtype)
    optimizer, twin = (torch.optim.AdamW(model.parameters(), lr=0.01) for model in (ours, theirs))
    scaler, twin_scaler = (torch.amp.GradScaler("cpu", enabled=scaled, growth_interval=3) for _ in range(2))
    probe, before, after = Probe(ours if with_model else None), [], []
    for seed in range(8):
        backward(theirs, seed, twin_scaler)
        twin_scaler.unscale_(twin)
        before.append(norm_of(theirs))
        if "max_norm" in clipping:
            nn.utils.clip_grad_norm_(theirs.parameters(), **clipping)
        elif clipping:
            nn.utils.clip_grad_value_(theirs.parameters(), **clipping)
        after.append(norm_of(theirs))
        twin_scaler.step(twin)
        twin_scaler.update()
        backward(ours, seed, scaler)
        assert not probe.optimizer_step(optimizer, scaler=scaler, **clipping).skipped
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert scaler.state_dict() == twin_scaler.state_dict()
    values, tolerance = summarise([probe.drain()]).values, 1e-5 if dtype == torch.float32 else 2e-2
    assert values["grad_norm"] == pytest.approx(before, rel=tolerance)
    assert values["grad_norm_post_clip"] == pytest.approx(after, rel=tolerance)
    assert values["grad_clipped"] == [a != b for a, b in zip(before, after, strict=True)]
    assert set(values["grad_clipped"]) == ({0, 1} if clipping else {0})


def test_mixed_precisions_are_bit_identical_and_named_rightly():
    ours, theirs = network(), network()
    for model in (ours, theirs):
        model[0].bfloat16()
        torch.manual_seed(1)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
    layers = {f"grad_norm/by_layer/{index}": [pytest.approx(norm_of(ours[index]), rel=1e-2)] for index in (0, 2)}
    probe = Probe(ours)
    probe.learning_rate_scale = 0.5
    norm, _ = probe.optimizer_step(torch.optim.SGD(ours.parameters(), lr=torch.tensor(0.25)), max_norm=1.0)
    assert norm == nn.utils.clip_grad_norm_(theirs.parameters(), 1.0).item()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(ours.parameters(), theirs.parameters(), strict=True))
    values = summarise([probe.drain()]).values
    assert {name: value for name, value in values.items() if "by_layer" in name} == layers
    assert values["learning_rate"] == [0.125]


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("clipping", [{"max_norm": 1.0}, {"clip_value": 0.5}, {}])
def test_a_non_finite_update_is_skipped_and_its_layer_named(clipping, poison):
    model = network()
    before, optimizer, probe = copy.deepcopy(model.state_dict()), torch.optim.Adam(model.parameters()), Probe(model)
    backward(model, 0)
    model[2].bias.grad[0] = poison
    norm, skipped = probe.optimizer_step(optimizer, **clipping)
    assert skipped and not math.isfinite(norm) and not optimizer.state
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    values = summarise([probe.drain()]).values
    assert (values["update_skipped"], values["grad_clipped"]) == ([1], [bool(clipping)])
    assert [math.isfinite(values[f"grad_norm/by_layer/{index}"][0]) for index in (0, 2)] == [True, False]


def test_a_scaler_overflow_is_a_failure_only_when_no_scaling_is_left():
    model, scaler, probe = network(), torch.amp.GradScaler("cpu", init_scale=4.0), Probe()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for seed in range(3):
        backward(model, seed, scaler)
        model[0].bias.grad[0] = math.inf
        if seed == 1:
            scaler.unscale_(optimizer)
        assert probe.optimizer_step(optimizer, max_norm=1.0, scaler=scaler).skipped
    values = summarise([probe.drain()]).values
    assert (values["loss_scale"], values["update_skipped"], values["grad_norm"]) == ([4, 2, 1], [1], [math.inf])


def test_it_follows_the_optimizer_it_is_given():
    actor, critic, head = network(), network(), nn.Linear(3, 1)
    probe, optimizer = Probe(actor), torch.optim.SGD(actor.parameters(), lr=0.0)
    assert probe.optimizer_step(optimizer, max_norm=1.0) == (0, False)
    backward(actor, 3)
    backward(critic, 1)
    assert probe.optimizer_step(torch.optim.SGD(critic.parameters(), lr=0.0)).norm == pytest.approx(norm_of(critic))
    optimizer.add_param_group({"params": head.parameters()})
    head(torch.ones(3)).backward()
    assert probe.optimizer_step(optimizer).norm == pytest.approx(math.hypot(norm_of(actor), norm_of(head)))


def test_sparse_gradients():
    table = nn.Embedding(5, 4, sparse=True)
    table(torch.tensor([1, 1])).sum().backward()
    assert Probe(table).optimizer_step(torch.optim.SGD(table.parameters(), lr=1.0), max_norm=1.0).norm == 4
    assert table.weight.grad.to_dense().norm().item() == pytest.approx(1)


@pytest.mark.parametrize("clipping", [{"max_norm": 0}, {"clip_value": -1}, {"max_norm": 1, "clip_value": 1}])
def test_a_senseless_limit_is_refused(clipping):
    with pytest.raises(ValueError, match=r"above 0|not both"):
        Probe().optimizer_step(torch.optim.SGD(network().parameters()), **clipping)


def test_layer_names_are_plain_and_bounded():
    def names(depth):
        blocks = [f"module.model.layers.{index}._checkpoint_wrapped_module.mlp.up.weight" for index in range(depth)]
        return layer_names(["module.model.embed.weight", *blocks, "module.lm_head.weight"])

    assert names(2) == ["model.embed", "model.layers.0", "model.layers.1", "lm_head"]
    assert names(80)[:4] == ["model.embed", "model.layers.0-1", "model.layers.0-1", "model.layers.2-3"]
    assert all(len(set(names(depth))) <= MAX_LAYERS for depth in range(40, 400, 7))
    assert len(set(layer_names([f"part{index}.weight" for index in range(1000)]))) <= MAX_LAYERS

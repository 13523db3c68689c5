"""What each rank of test_distributed.py runs. One process pair serves every scenario, since starting them is slow."""

import json
import math
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.signals.reference import assert_matches, batch, observe, rows
from trainer_agent.probe import Probe, summarise
from trainer_agent.signals.norms import shard


def network():
    torch.manual_seed(0)
    # Odd sizes shard unevenly, and the last layer leaves one rank's shard empty.
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 7), nn.Linear(7, 1))


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp1(model, **options):
    policy = ModuleWrapPolicy({nn.Linear})
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), auto_wrap_policy=policy, **options)


def tensor_parallel(model, headless=False, other_mesh=False):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    if headless:
        model[3] = nn.Identity()
    if other_mesh:
        fully_shard(model[3], mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("dp",)))
    return parallelize_module(model, mesh, plan)


def gathered(probe):
    parts = [None, None]
    dist.all_gather_object(parts, probe.drain())
    return summarise(parts)


def backward(model, seed, scaler=None):
    model.zero_grad()
    # Every rank has the same batch, so an unwrapped model gives the true gradients.
    loss = model(torch.randn(4, 5, generator=torch.Generator().manual_seed(seed))).square().sum() * 9.0 ** (seed - 2)
    (scaler.scale(loss) if scaler else loss).backward()


def state(model):
    return [shard(parameter).detach().clone() for parameter in model.parameters()]


def check_training(wrap, *, torch_can_clip=True, plain=network):
    for with_model, clipping in ((True, {"max_norm": 1.0}), (False, {"max_norm": 1.0}), (True, {"clip_value": 0.3})):
        ours, theirs, whole = wrap(network()), wrap(network()), plain()
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.1, foreach=False) for model in (ours, theirs, whole)]
        probe, whole_probe = Probe(ours if with_model else None), Probe(whole)
        for seed in range(4):
            for model in (ours, theirs, whole):
                backward(model, seed)
            norm, skipped = probe.optimizer_step(optimizers[0], **clipping)
            whole_probe.optimizer_step(optimizers[2], **clipping)
            assert not skipped
            if torch_can_clip:
                if "clip_value" in clipping:
                    nn.utils.clip_grad_value_(theirs.parameters(), **clipping)
                else:
                    clip = getattr(theirs, "clip_grad_norm_", partial(nn.utils.clip_grad_norm_, [*theirs.parameters()]))
                    total = clip(1.0)
                    assert norm == (total.full_tensor() if hasattr(total, "full_tensor") else total).item()
                optimizers[1].step()
                torch.testing.assert_close(state(ours), state(theirs), rtol=0, atol=0)

        values, expected = gathered(probe).values, summarise([whole_probe.drain()]).values
        assert set(values["grad_clipped"]) == {0, 1}
        for name in expected:
            if with_model or "by_layer" not in name:
                assert values[name] == pytest.approx(expected[name], rel=1e-4), (name, values, expected)

        before = state(ours)
        backward(ours, 0)
        poison(ours)
        assert probe.optimizer_step(optimizers[0], **clipping).skipped
        torch.testing.assert_close(state(ours), before, rtol=0, atol=0)
        assert not math.isfinite(gathered(probe).values["grad_norm"][0])


def poison(model):
    if dist.get_rank() == 1:
        gradients = (shard(parameter.grad) for parameter in model.parameters() if parameter.grad is not None)
        next(gradient for gradient in gradients if gradient.numel()).fill_(math.nan)


def check_scalers():
    for wrap, kind in (
        (nn.parallel.DistributedDataParallel, torch.amp.GradScaler),
        (fsdp2, torch.amp.GradScaler),
        (fsdp1, ShardedGradScaler),
    ):
        model, scaler = wrap(network()), kind("cpu", init_scale=8.0)
        optimizer, probe = torch.optim.SGD(model.parameters(), lr=0.1), Probe(model)
        for seed in range(3):
            backward(model, seed, scaler)
            if seed == 1:
                poison(model)
            assert probe.optimizer_step(optimizer, max_norm=1.0, scaler=scaler).skipped == (seed == 1)
        assert scaler.get_scale() == 4
        assert gathered(probe).values["update_skipped"] == [0, 0]


def check_data_parallel_tokens():
    data = batch()
    for group in (None, dist.group.WORLD):
        for cut in (5, 12):
            mine = rows(data, slice(cut) if dist.get_rank() else slice(cut, None))
            assert_matches(gathered(observe(Probe(group=group), mine)), data)
    data["mask"][:5] = False
    assert_matches(gathered(observe(Probe(), rows(data, slice(5) if dist.get_rank() else slice(5, None)))), data)


def check_model_parallel_tokens():
    data = batch()
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    assert_matches(gathered(observe(Probe(group=alone), data)), data)
    # Pipeline stages: only the last has logprobs.
    probe = Probe(group=alone)
    if dist.get_rank():
        observe(probe, data)
    else:
        probe.observe_rollout(rewards=data["rewards"], groups=data["groups"])
    assert_matches(gathered(probe), data)


SCENARIOS = {
    "ddp": partial(check_training, nn.parallel.DistributedDataParallel),
    "fsdp2": partial(check_training, fsdp2),
    "fsdp1": partial(check_training, fsdp1),
    "fsdp1 original parameters": partial(check_training, partial(fsdp1, use_orig_params=True)),
    "fsdp1 unsharded": partial(check_training, partial(fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD)),
    "tensor parallel": partial(check_training, partial(tensor_parallel, headless=True), plain=lambda: network()[:3]),
    "tensor parallel and plain": partial(check_training, tensor_parallel, torch_can_clip=False),
    "two meshes": partial(check_training, partial(tensor_parallel, other_mesh=True), torch_can_clip=False),
    "scalers": check_scalers,
    "data-parallel tokens": check_data_parallel_tokens,
    "model-parallel tokens": check_model_parallel_tokens,
}


def main(rank, folder):
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    outcomes = {}
    for name, scenario in SCENARIOS.items():
        try:
            scenario()
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
    Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])

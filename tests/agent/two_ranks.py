"""One of two real ranks, for test_ranks.py. It prints what it saw as a line of JSON."""

import json
import math
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from trainer_agent import Agent, RecoveryError
from trainer_agent.delivery.client import Client

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])


def build(kind):
    torch.manual_seed(0)
    # Five rows do not split evenly, and batch norm's statistics differ between ranks.
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 1))
    torch.manual_seed(RANK + 1)
    if kind == "ddp":
        return DistributedDataParallel(model, broadcast_buffers=False)
    if kind == "fsdp1":
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def post(agent, action, body):
    assert agent.flush(60)
    Client().request("POST", f"/api/v1/runs/{agent.run_id}/{action}", body)


def replay(kind):
    model = build(kind)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    ran, logprobs = [], -torch.arange(1.0, 5.0)[None]
    with Agent(kind, model=model, run_id=kind, wait_for_verdict=True) as agent:
        agent.checkpoints(FOLDER / kind, every=3, state={"model": model, "optimizer": optimizer})
        for step in agent.steps(12):
            loss = model(torch.randn(8, 3)).square().mean()
            loss.backward()
            agent.optimizer_step(optimizer, max_norm=1.0)
            optimizer.zero_grad()
            # Rank 0 has one token with a gap of 1/128. Rank 1 has three with none, or on even steps none at all.
            mask = torch.arange(4)[None] < (1 if RANK == 0 else 3 * (step % 2))
            agent.observe_rollout(sampler_logprobs=logprobs - (1 - RANK) / 128, old_logprobs=logprobs, mask=mask)
            agent.log({"rank": RANK})
            ran.append([step, loss.item(), sum(buffer.sum().item() for buffer in model.buffers())])
            if RANK == 0 and step == 10 and not agent.rollbacks:
                post(agent, "rollback", {"remedies": []})
    return ran


def pause_then_fail():
    def load(path):
        if RANK == 1:
            raise OSError("unreadable")

    def on_pause(paused):
        pauses.append([agent.step, paused])
        if paused and RANK == 0:
            threading.Timer(0.5, post, (agent, "rollback", {})).start()

    pauses = []
    try:
        with Agent("failing", run_id="failing", wait_for_verdict=True, on_pause=on_pause) as agent:
            agent.checkpoints(FOLDER / "failing", save=lambda path: (path / str(RANK)).touch(), load=load)
            for step in agent.steps(20):
                if RANK == 0 and step == 7:
                    post(agent, "pause", {})
    except RecoveryError as error:
        return pauses, str(error)
    return pauses, None


def poisoned_shard():
    model = build("fsdp2")
    with Agent("poisoned", run_id="poisoned") as agent:
        agent.checkpoints(FOLDER / "poisoned", every=1, state={"model": model})
        for _ in agent.steps(1):
            if RANK == 1:
                model[0].weight.data.to_local().fill_(math.nan)


dist.init_process_group("gloo", init_method=f"file://{FOLDER}/rendezvous", rank=RANK, world_size=2)
seen = {kind: replay(kind) for kind in ("ddp", "fsdp2", "fsdp1")} | {"failing": pause_then_fail()}
poisoned_shard()
print(json.dumps(seen))
dist.barrier()
dist.destroy_process_group()

"""One of two real ranks, for test_snapshots.py. It prints what it saw as a line of JSON."""

import json
import logging
import sys
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from trainer_agent import Agent
from trainer_agent.delivery.client import Client
from trainer_agent.errors import logger
from trainer_agent.recovery import memory
from trainer_agent.recovery.snapshots import RESERVE
from trainer_agent.recovery.torch_state import TorchState

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
WRAPPERS = {
    "ddp": lambda model: DistributedDataParallel(model, broadcast_buffers=False),
    "fsdp1": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    "fsdp2": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))),
}


def roll_back_three_times(kind):
    """Before the third, rank 1 runs short of memory."""
    torch.manual_seed(0)
    # One row leaves a rank with an empty shard, and batch norm's statistics differ between ranks.
    model = WRAPPERS[kind](torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 1)))
    torch.manual_seed(RANK + 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    ran, log = [], BufferingHandler(1000)
    logger.addHandler(log)
    with Agent(kind, run_id=kind, wait_for_verdict=True) as agent:
        agent.checkpoints(FOLDER / kind, every=2, state={"model": model, "optimizer": optimizer})
        shelf = agent._steering.checkpoints._hooks.snapshots._shelf
        for step in agent.steps(5):
            loss = model(torch.randn(8, 3)).square().mean()
            loss.backward()
            agent.optimizer_step(optimizer)
            optimizer.zero_grad()
            ran.append([step, loss.item(), sum(buffer.sum().item() for buffer in model.buffers())])
            if step == 4 and len(agent.rollbacks) < 3:
                target = next((FOLDER / kind).glob("step-000002-*"))
                if RANK == 1 and len(agent.rollbacks) == 2:
                    with patch.object(memory, "available", int):
                        shelf.relieve()
                if RANK == 0:
                    assert agent.flush(60)
                    order = {"checkpoint_id": target.name, "remedies": []}
                    Client().request("POST", f"/api/v1/runs/{kind}/rollback", order)
    return {"ran": ran, "sources": [each.args[-1] for each in log.buffer if "comes from" in each.msg]}


def kept_with_a_shared_budget():
    memory.available = lambda: RESERVE + 7_000_000
    objects = TorchState({"weight": torch.ones(250_000)})
    folders = [FOLDER / name for name in "ab"]
    objects.keep(folders)
    for folder in folders:
        objects.save(folder).result()
    return [objects.pin(folder) for folder in folders]


logger.setLevel(logging.INFO)
dist.init_process_group("gloo", init_method=f"file://{FOLDER}/rendezvous", rank=RANK, world_size=2)
print(json.dumps({kind: roll_back_three_times(kind) for kind in WRAPPERS} | {"kept": kept_with_a_shared_budget()}))
dist.barrier()
dist.destroy_process_group()

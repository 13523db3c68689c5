"""The trainer that the faults happen to: real torch training, with a journal of what it did.

Each step logs a `ticket` that no other step of any process has. Files in `switches` make it misbehave or finish.
"""

import hashlib
import math
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.chaos import clock
from tests.chaos.forks import note
from trainer_agent import Agent

TICKETS_PER_LIFE = 10**6
SAVE_EVERY = 5


class Training:
    """It is part of its own state, so it sees each save and load."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.state = {"model": self.model, "training": self, "optimizer": self.optimizer}
        # The last step's ticket, and each reseed remedy that this state has had.
        self.ticket, self.seeds = 0, []
        self.journal = False

    def state_dict(self):
        if self.journal:
            note("saving")
        return {"ticket": self.ticket, "seeds": list(self.seeds)}

    def load_state_dict(self, state):
        if self.journal:
            note("loading")
            time.sleep(0.01)  # As a real load would, it leaves time for a kill.
        self.ticket, self.seeds = state["ticket"], list(state["seeds"])

    def digest(self):
        moments = [tensor for each in self.optimizer.state.values() for _, tensor in sorted(each.items())]
        flat = torch.cat([tensor.detach().reshape(-1) for tensor in (*self.model.parameters(), *moments)])
        return hashlib.sha256(flat.numpy().tobytes()).hexdigest()[:16]

    def step(self, agent, batch, poisoned):
        loss = (self.model(batch[:, 1:]) - batch[:, :1]).square().mean() * (math.nan if poisoned else 1)
        loss.backward()
        if dist.is_initialized():
            for parameter in self.model.parameters():
                dist.all_reduce(parameter.grad)
        result = agent.optimizer_step(self.optimizer, max_norm=10.0)
        self.optimizer.zero_grad()
        agent.log({"loss": loss})
        return bool(result.skipped)


def main(life, folder, switches, rank=0, ranks=1, workers=0, skew=0, blind_rank=None, **options):
    switches = Path(switches)
    if rank == blind_rank:
        folder += "-not-mounted"
    if skew:
        clock.skew(skew)
    if ranks > 1:
        dist.init_process_group("gloo", init_method=f"file://{switches}/meet-{life}", rank=rank, world_size=ranks)
    training = Training()
    training.journal = True
    data = torch.randn(12 * 256, 9, generator=torch.Generator().manual_seed(rank))
    loader = DataLoader(data, batch_size=256, num_workers=workers, multiprocessing_context="fork" if workers else None)

    def loaded():
        note("loaded", step=agent.step, ticket=training.ticket, digest=training.digest(), seeds=training.seeds)

    with Agent("chaos", model=training.model, on_pause=_on_pause, **options) as agent:
        agent.checkpoints(folder, every=SAVE_EVERY, state=training.state)
        agent.remedies(resync=loaded, reseed=lambda seed: training.seeds.append(seed))
        for count, (step, batch) in enumerate(agent.batches(loader, 10**9), 1):
            if rank == 0 and (switches / "confirm").exists() and count % 4 == 0 and agent.flush():
                note("acknowledged", ticket=life * TICKETS_PER_LIFE + count - 1)
            if (switches / "jump").exists():
                clock.skew(float((switches / "jump").read_text() or 0))
            skipped = training.step(agent, batch, (switches / "poison").exists() and not agent.rollbacks)
            training.ticket = life * TICKETS_PER_LIFE + count
            note("step", step=step, ticket=training.ticket, digest=training.digest(), skipped=skipped)
            agent.log({"ticket": training.ticket})
            if _agreed((switches / f"finish-{life}").exists()):
                break
            time.sleep(0.01)
    if ranks > 1:
        dist.destroy_process_group()


def _on_pause(paused):
    note("paused" if paused else "resumed")


def _agreed(flag):
    flags = torch.tensor(float(flag))
    if dist.is_initialized():
        dist.all_reduce(flags)
    return bool(flags)

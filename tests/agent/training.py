"""A small real training loop with everything that a rollback has to restore."""

import random
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils.data import DataLoader

from tests.support import wait_for


class Trainer:
    def __init__(self, seed=0):
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        layers = (torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))
        self.model = torch.nn.Sequential(*layers)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        self.loader = DataLoader(torch.randn(7 * 64, 6), batch_size=64, shuffle=True)
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def step(self, agent, batch, blow_up=1.0):
        target = batch.sum(dim=1, keepdim=True) + 0.01 * (random.random() + np.random.rand())
        loss = (self.model(batch) - target).square().mean() * blow_up
        loss.backward()
        if agent:
            agent.optimizer_step(self.optimizer, max_norm=3.6)
            agent.log({"loss": loss})
        else:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 3.6)
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return loss.item()

    def weights(self):
        return torch.nn.utils.parameters_to_vector(self.model.parameters()).detach().clone()

    def unguarded(self, steps):
        losses = []
        while len(losses) < steps:
            for batch in self.loader:
                losses.append(self.step(None, batch))
                if len(losses) == steps:
                    break
        return losses


@dataclass
class Operator:
    """Issues each command once, from inside the step, and returns when the agent has it."""

    collector: object
    agent: object
    done: set = field(default_factory=set)

    def at(self, step, action, **body):
        if self.agent.step == step and (step, action) not in self.done:
            self.done.add((step, action))
            assert self.agent.flush(60)
            command = self.collector.post(self.agent.run_id, action, **body).raise_for_status().json()
            wait_for(lambda: self.command(command["id"])["state"] != "pending")

    def command(self, command_id):
        return next(each for each in self.collector.get(self.agent.run_id, "commands") if each["id"] == command_id)

    def checkpoint(self, step):
        found = self.collector.get(self.agent.run_id, "checkpoints")
        return next(each for each in found if each["step"] == step and each["kind"] != "postmortem")

"""Cuts a rollout into updates, ranks' shares and padded micro-batches."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from trainer_agent.rl.config import Config


@dataclass
class Episode:
    prompt: list[int]
    response: list[int]
    sampler_logprobs: list[float]
    advantage: float

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)


@dataclass
class Share:
    """One rank's part of one update."""

    micro_batches: list[list[Episode]]
    # What the loss is averaged over: the tokens or sequences of the whole update, on every rank.
    count: int


def plan_updates(episodes: list[Episode], config: Config, ranks: int, rng: np.random.Generator) -> list[list[Share]]:
    """For each rank, its share of each update. Ranks get equally many micro-batches, as FSDP needs."""
    plans: list[list[Share]] = [[] for _ in range(ranks)]
    for indices in np.array_split(rng.permutation(len(episodes)), min(config.algorithm.updates, len(episodes))):
        # Longest first, so that neighbours need little padding and ranks get like amounts of work.
        waiting = sorted((episodes[index] for index in indices), key=len, reverse=True)
        by_token = config.algorithm.average == "token"
        count = sum(len(episode.response) for episode in waiting) if by_token else len(waiting)
        rounds = []
        while waiting:
            size = max(1, config.optimizer.micro_batch_tokens // len(waiting[0])) * ranks
            rounds.append(waiting[:size])
            waiting = waiting[size:]
        for rank, plan in enumerate(plans):
            plan.append(Share([dealt[rank::ranks] for dealt in rounds], count))
    return plans


@dataclass
class MicroBatch:
    """`tokens` holds prompt and response, padded on the right. The rest is [sequences, response tokens]."""

    tokens: Tensor
    prompt_lengths: Tensor
    responses: Tensor
    mask: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None

    @classmethod
    def pad(cls, episodes: list[Episode], device: torch.device) -> Self:
        # A rank left without episodes still takes part in the collectives, with one that is masked out.
        rows = episodes or [Episode([0], [0], [0.0], 0.0)]

        def padded(lists: list, dtype: torch.dtype) -> Tensor:
            width = max(map(len, lists))
            return torch.tensor([row + [0] * (width - len(row)) for row in lists], dtype=dtype, device=device)

        return cls(
            tokens=padded([row.prompt + row.response[:-1] for row in rows], torch.long),
            prompt_lengths=torch.tensor([len(row.prompt) for row in rows], device=device),
            responses=padded([row.response for row in rows], torch.long),
            mask=padded([[bool(episodes)] * len(row.response) for row in rows], torch.bool),
            sampler_logprobs=padded([row.sampler_logprobs for row in rows], torch.float32),
            advantages=torch.tensor([row.advantage for row in rows], dtype=torch.float32, device=device),
        )

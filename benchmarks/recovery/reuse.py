"""Most runs share most of their steps with another, so a step whose inputs are bit-identical is computed once.

Only sampling, updates and evaluation are reused. The loop, faults, agent, checkpoints and collector always run.
"""

import hashlib
import pickle
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from trainer_agent.rl.faults import Effects
from trainer_agent.rl.learner import Learned, Learner
from trainer_agent.rl.rollout import Rollout, Rollouts

_collect, _learn, _answer = Rollouts.collect, Learner.learn, Learner.answer


class Reuse:
    """For runs in this process whose configs differ only in their faults."""

    def __init__(self) -> None:
        self._known: ChainMap[bytes, Any] = ChainMap()

    @contextmanager
    def active(self) -> Iterator[None]:
        with (
            patch.object(Rollouts, "collect", lambda *args: self._collect(*args)),
            patch.object(Learner, "learn", lambda *args: self._learn(*args)),
            patch.object(Learner, "answer", lambda *args: self._answer(*args)),
        ):
            yield

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """Drop the steps that are added inside, which take a megabyte each."""
        self._known = self._known.new_child()
        try:
            yield
        finally:
            self._known = self._known.parents

    def _collect(self, rollouts: Rollouts, position: int, rng: np.random.Generator, effects: Effects) -> Rollout:
        key = _digest([], rollouts._cluster.samplers("checksum"), position, rng.bit_generator.state, effects)
        if key not in self._known:
            self._known[key] = _collect(rollouts, position, rng, effects), rng.bit_generator.state
        rollout, rng.bit_generator.state = self._known[key]
        return rollout

    def _learn(self, learner: Learner, shares: list, lr: float, effects: Effects) -> Learned:
        key = _digest(_state(learner), shares, lr, effects, learner._probe is None)
        # The first update creates the optimizer's state, so there is nothing yet to copy into.
        if key not in self._known or not learner._optimizer.state:
            learned = pickle.dumps(_learn(learner, shares, lr, effects))
            self._known[key] = learned, [tensor.clone() for tensor in _state(learner)]
        learned, after = self._known[key]
        torch._foreach_copy_(_state(learner), after)
        return pickle.loads(learned)

    def _answer(self, learner: Learner, *question: object) -> Any:
        key = _digest(_state(learner), question)
        if key not in self._known:
            self._known[key] = _answer(learner, *question)
        return self._known[key]


def _state(learner: Learner) -> list[torch.Tensor]:
    weights = list(learner._policy.parameters())
    moments = [tensor for each in weights for _, tensor in sorted(learner._optimizer.state.get(each, {}).items())]
    return [tensor.detach() for tensor in weights + moments]


def _digest(tensors: Iterable[torch.Tensor], *others: object) -> bytes:
    digest = hashlib.sha256(pickle.dumps(others))
    for tensor in tensors:
        digest.update(tensor.numpy().tobytes())
    return digest.digest()

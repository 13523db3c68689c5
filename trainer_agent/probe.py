"""The part of the agent that touches tensors. Workers hold one each; whoever reports merges what they drain."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from trainer_agent.protocol import Signal
from trainer_agent.signals import outcomes
from trainer_agent.signals.observations import Observations, Tally, gradient_values, update_tally
from trainer_agent.signals.summary import Summary, summarise

if TYPE_CHECKING:
    from trainer_agent.signals.gradients import Stepper

__all__ = ["Observations", "Probe", "StepResult", "Summary", "summarise"]


class StepResult(NamedTuple):
    norm: float
    skipped: bool


class Probe:
    """Measures rollouts, updates and gradients. Only `optimizer_step` waits for the device or for other ranks.

    `group` is the data-parallel process group; without one, every rank is taken to see its own tokens.
    """

    def __init__(self, model: Any = None, *, group: Any = None) -> None:
        self.model = model
        self.group = group
        self.learning_rate_scale = 1.0
        self._source = os.urandom(8)
        self._steppers: WeakKeyDictionary[Any, Stepper] = WeakKeyDictionary()
        self._pending: list[tuple[str, Callable[[], Tally]]] = []
        self._lock = threading.Lock()

    def observe_rollout(
        self,
        *,
        sampler_logprobs: Any = None,
        old_logprobs: Any = None,
        mask: Any = None,
        rewards: Any = None,
        sampler_version: Any = None,
        token_ids: Any = None,
        groups: Any = None,
        truncated: Any = None,
    ) -> None:
        """Record a batch of sampled sequences, or a part of one.

        Logprobs, `mask` and `token_ids` are [sequences, tokens]; `rewards` and `truncated` have a value a sequence.
        `groups` is the group size, or an id for each sequence that means the same on every rank.
        """
        sequences = None
        readers: dict[str, Callable[[], Tally]] = {}
        if not (sampler_logprobs is None and old_logprobs is None and mask is None and token_ids is None):
            from trainer_agent.signals import rollout

            sequences, readers = rollout.observe(sampler_logprobs, old_logprobs, mask, token_ids)
        self._record(readers | outcomes.observe(sequences, rewards, groups, truncated, sampler_version))

    def observe_update(
        self,
        *,
        logprobs: Any,
        old_logprobs: Any,
        mask: Any = None,
        advantages: Any = None,
        clip: Sequence[float | None] | None = None,
        algorithm: str = "grpo",
    ) -> None:
        """Record the policy ratio of a micro-batch. `clip` holds the ratio's bounds, such as (0.8, 1.28)."""
        from trainer_agent.signals import policy

        self._record({"policy": policy.observe(logprobs, old_logprobs, mask, advantages, clip, algorithm)})

    def optimizer_step(
        self, optimizer: Any, *, max_norm: float | None = None, clip_value: float | None = None, scaler: Any = None
    ) -> StepResult:
        """Clip and step, or skip if any rank's gradients are non-finite. Every rank must call it.

        With a GradScaler it stands for `unscale_`, `step` and `update` too.
        """
        from trainer_agent.signals.gradients import Stepper

        if max_norm is not None and clip_value is not None:
            raise ValueError("pass max_norm or clip_value, not both")
        limit = clip_value if max_norm is None else max_norm
        if limit is not None and not limit > 0:
            raise ValueError(f"the clipping limit must be above 0, or None for no clipping, not {limit}")
        stepper = self._steppers.get(optimizer)
        if stepper is None or not stepper.fits(optimizer):
            stepper = self._steppers[optimizer] = Stepper(self.model, optimizer, self.group)
        norm, skipped, values = stepper.step(optimizer, max_norm and float(max_norm), clip_value, scaler)
        if Signal.LEARNING_RATE in values:
            values[Signal.LEARNING_RATE] *= self.learning_rate_scale
        self._record({"updates": lambda: update_tally(values)})
        return StepResult(norm, skipped)

    def observe_gradients(self, norm: Any, *, max_norm: float | None = None, skipped: Any = False) -> None:
        """Record an update that an engine made itself, from its norm before clipping. A `max_norm` of 0 is off."""
        read_norm, read_skipped = outcomes.scalar(norm, "norm"), outcomes.scalar(skipped, "skipped")
        limit = float(max_norm) if max_norm is not None and max_norm > 0 else None
        self._record({"updates": lambda: update_tally(gradient_values(read_norm(), limit, bool(read_skipped())))})

    def drain(self) -> Observations:
        """Hand over everything since the last drain, for `summarise`."""
        with self._lock:
            pending, self._pending = self._pending, []
        dist = sys.modules.get("torch.distributed")
        if dist is None or not dist.is_available() or not dist.is_initialized():
            return Observations(self._source, 0, None, pending)
        data_rank = None if self.group is None else dist.get_rank(self.group)
        return Observations(self._source, dist.get_rank(), data_rank, pending)

    def _record(self, readers: dict[str, Callable[[], Tally]]) -> None:
        with self._lock:
            self._pending += readers.items()

"""The Trainer's place in its data, in a form that can be saved, rewound and moved forward."""

import math
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from accelerate import skip_first_batches
from transformers.trainer_utils import has_length

from trainer_agent.recovery import rng
from trainer_agent.recovery.data import set_workers

END = object()
SAVED_ATTRIBUTES = ("skipped", "epoch", "index", "_sampler_states", "_shuffled_with", "_drawn_with")


class PassIsOver(Exception):
    """A stream without a length had nothing left at the position."""


class Position:
    """Stands in for the loader: iterating gives the rest of the present epoch.

    Going back repeats the epoch's shuffle and jumps in the sampler, so the batches before the position are not read.
    """

    def __init__(self, loader: Any, accumulation: int, resume_loader: Callable[[Any, int], Any] | None = None) -> None:
        """`resume_loader` is the trainer's override of `get_resumed_dataloader`, if it has one."""
        self._loader, self._accumulation, self._resume_loader = loader, accumulation, resume_loader
        self._restored = False
        self.length = len(loader) if has_length(loader) else None
        self.skipped = False
        self.begin(0)

    def begin(self, epoch: int, index: int = 0) -> None:
        self.epoch, self.index = epoch, index
        self._sampler_states = [_capture(sampler) for sampler in self._samplers()]
        # The global random state when the epoch was shuffled, and when its latest batch was drawn.
        self._shuffled_with = rng.capture() if index else None
        self._drawn_with: dict[str, Any] | None = None

    def skip(self, steps: int) -> None:
        self.skipped |= steps > 0
        done = math.ceil(self.index / self._accumulation) + steps
        epochs, done = divmod(done, math.ceil(self.length / self._accumulation)) if self.length else (0, done)
        if epochs:
            self.begin(self.epoch + epochs)
        self.index = done * self._accumulation

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SAVED_ATTRIBUTES}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._restored = True
        self._rewind_samplers()
        self.skip(0)  # From an epoch's end to the next one's start.

    def __iter__(self) -> Iterator[Any]:
        start = self.index
        self._shuffled_with = self._shuffled_with or rng.capture()
        restored, self._restored = self._restored, False
        if self._resume_loader and (start or restored):
            batches = self._resume_with_override(self._resume_loader, self._shuffled_with)
        else:
            batches = self._resume(self._shuffled_with) if start else iter(self._at_epoch(self._loader))
        while True:
            randomness = rng.capture()
            if (batch := next(batches, END)) is END:
                break
            self.index, self._drawn_with = self.index + 1, randomness
            yield batch
        if start and self.index == start:
            raise PassIsOver

    def _resume(self, shuffled_with: dict[str, Any]) -> Iterator[Any]:
        """Accelerate collates one batch ahead. Drawing the last one again as it was drawn repeats a random collator."""
        present = rng.capture()
        rng.restore(shuffled_with)
        loader = self._at_epoch(self._loader)
        batches = iter(self._at_epoch(skip_first_batches(loader, self.index - 2)) if self.index > 2 else loader)
        if self.index > 1:
            next(batches, None)
            rng.restore(self._drawn_with or shuffled_with)
        next(batches, None)
        rng.restore(present)
        return batches

    def _resume_with_override(
        self, resume_loader: Callable[[Any, int], Any], shuffled_with: dict[str, Any]
    ) -> Iterator[Any]:
        """Pass the exact index, as the Trainer does. A stateful loader also needs the call to return to index 0."""
        present = rng.capture()
        rng.restore(shuffled_with)
        batches = iter(self._at_epoch(resume_loader(self._at_epoch(self._loader), self.index)))
        first_batch = list(islice(batches, 1))
        if self.index:
            rng.restore(present)
        return chain(first_batch, batches)

    def _at_epoch(self, loader: Any) -> Any:
        if set_workers(loader, running=self.epoch > 0):
            self._rewind_samplers()
        # Accelerate does not pass the epoch on to a batch sampler that it has sharded.
        for each in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(self.epoch)
        return loader

    def _rewind_samplers(self) -> None:
        for sampler, saved in zip(self._samplers(), self._sampler_states, strict=False):
            _restore(sampler, saved)

    def _samplers(self) -> list[Any]:
        found = [self._loader]
        for owner in found:
            inner = (getattr(owner, name, None) for name in ("sampler", "batch_sampler"))
            found += [each for each in inner if each is not None and not any(each is seen for seen in found)]
        return found


def _capture(sampler: Any) -> dict[str, Any]:
    """TRL's sampler ignores an epoch that it has passed, so `set_epoch` alone cannot rewind it."""
    generator: Any = getattr(sampler, "generator", None)
    return {
        "epoch": getattr(sampler, "__dict__", {}).get("epoch"),
        "generator": rng.to_bytes(generator.get_state()) if hasattr(generator, "get_state") else None,
    }


def _restore(sampler: Any, saved: dict[str, Any]) -> None:
    if isinstance(saved["epoch"], int):
        sampler.epoch = saved["epoch"]
    if saved["generator"] and getattr(sampler, "generator", None) is not None:
        sampler.generator.set_state(rng.from_bytes(saved["generator"]))

"""A position in a data loader that can be saved, rewound and skipped."""

from collections.abc import Iterable, Iterator
from typing import Any

from trainer_agent.recovery import rng

END = object()


class DataCursor:
    """Counts passes and batches, and remembers the randomness that each pass was shuffled with.

    To rewind, it repeats that shuffle and reads forward to the position.
    """

    def __init__(self) -> None:
        self.epoch = self._index = self._skip = 0
        self._shuffle: dict[str, Any] | None = None
        self._iterator: Iterator[Any] | None = None
        self._first: tuple[Iterable[Any], dict[str, Any]] | None = None

    def meet(self, loader: Iterable[Any]) -> None:
        """Note how the run's first loader stands unread, since the starting checkpoint precedes any shuffle."""
        self._first = self._first or (loader, _capture(loader))

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "index": self._index, "skip": self._skip, "shuffle": self._shuffle}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._index, self._skip = state["epoch"], state["index"], state["skip"]
        self._shuffle, self._iterator = state["shuffle"], None
        if self._first and not (self.epoch or self._shuffle):
            _restore(*self._first)

    def skip(self, batches: int) -> None:
        if self._first and batches and not (self.epoch or self._shuffle):
            # Fix the first shuffle now. After a reseed, the skipped batches would not be the abandoned ones.
            self._shuffle = {"global": rng.capture()} | _capture(self._first[0])
            self._index, batches = 1, batches - 1
        self._skip += batches

    def reach(self, epoch: int) -> None:
        """Leave an earlier pass that the loop broke out of."""
        if self.epoch < epoch:
            self.epoch, self._index, self._shuffle, self._iterator = epoch, 0, None, None

    def next(self, loader: Iterable[Any], end_epoch: float) -> Any:
        """The next batch, or END once pass number `end_epoch` would begin."""
        rolled_over = False
        while self.epoch < end_epoch:
            if self._iterator is None:
                self._iterator = self._resume(loader) if self._shuffle else self._start(loader, rolled_over)
            for batch in self._iterator:
                self._index += 1
                if not self._skip:
                    return batch
                self._skip -= 1
            if not self._index:
                raise ValueError("the loader gave no batches")
            self.reach(self.epoch + 1)
            rolled_over = True
        return END

    def _start(self, loader: Iterable[Any], rolled_over: bool) -> Iterator[Any]:
        if rolled_over and not _counts_passes(loader) and (sampler := _epoch_sampler(loader)):
            sampler.set_epoch(sampler.epoch + 1)
        self._shuffle = {"global": rng.capture()} | _capture(loader)
        return iter(loader)

    def _resume(self, loader: Iterable[Any]) -> Iterator[Any]:
        assert self._shuffle is not None
        present = rng.capture()
        _restore(loader, self._shuffle)
        rng.restore(self._shuffle["global"])
        iterator = iter(loader)
        for _ in range(self._index):
            next(iterator, None)
        rng.restore(present)
        return iterator


def set_workers(loader: Any, *, running: bool) -> bool:
    """Persistent workers draw a seed before the shuffle does, but only in the pass that starts them.

    Returns whether they had to be started, which uses the loader's samplers.
    """
    base = getattr(loader, "base_dataloader", loader)
    if not getattr(base, "persistent_workers", False) or running == (base._iterator is not None):
        return False
    base._iterator = None
    if running:
        present = rng.capture()
        iter(base)
        rng.restore(present)
    return running


def _capture(loader: Any) -> dict[str, Any]:
    """What decides a pass's order, besides the global random state."""
    sampler = _epoch_sampler(loader)
    return {
        "generators": [rng.to_bytes(generator.get_state()) for generator in _generators(loader)],
        "sampler_epoch": loader.iteration if _counts_passes(loader) else sampler.epoch if sampler else None,
        "workers_running": getattr(loader, "_iterator", None) is not None,
    }


def _restore(loader: Any, state: dict[str, Any]) -> None:
    if "workers_running" in state:
        set_workers(loader, running=state["workers_running"])
    for generator, saved in zip(_generators(loader), state["generators"], strict=False):
        generator.set_state(rng.from_bytes(saved))
    counter = loader if _counts_passes(loader) else _epoch_sampler(loader)
    if counter is not None and state["sampler_epoch"] is not None:
        counter.set_epoch(state["sampler_epoch"])


def _counts_passes(loader: Any) -> bool:
    """Accelerate's loader does, and sets its sampler's epoch by that count."""
    return hasattr(loader, "set_epoch") and hasattr(loader, "iteration")


def _samplers(loader: Any) -> list[Any]:
    batcher = getattr(loader, "batch_sampler", None)
    # Accelerate's shard of a batch sampler wraps the whole one.
    return [getattr(owner, "sampler", None) for owner in (loader, batcher, getattr(batcher, "batch_sampler", None))]


def _epoch_sampler(loader: Any) -> Any:
    return next((each for each in _samplers(loader) if hasattr(each, "set_epoch") and hasattr(each, "epoch")), None)


def _generators(loader: Any) -> list[Any]:
    found = (getattr(owner, "generator", None) for owner in (loader, *_samplers(loader)))
    return [generator for generator in found if hasattr(generator, "get_state")]

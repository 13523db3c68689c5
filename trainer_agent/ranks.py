"""Agreement between the ranks of one trainer. With a single process, every call is local."""

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast

from trainer_agent.gloo import select_gloo_interface

# Ranks wait here for the slowest step, save or load. A dead rank shows as a closed connection, not as a timeout.
TIMEOUT = timedelta(days=7)


class Ranks:
    """Uses a gloo group of its own, so it neither touches the GPU nor interleaves with the trainer's collectives.

    Every rank must construct it and make the same calls in the same order.
    """

    def __init__(self, distributed: bool = True) -> None:
        self._dist: Any = sys.modules.get("torch.distributed", False)
        active = bool(distributed and self._dist) and self._dist.is_available() and self._dist.is_initialized()
        self.rank: int = self._dist.get_rank() if active else 0
        self.size: int = self._dist.get_world_size() if active else 1
        self.group: Any = None
        if self.size > 1:
            store = self._dist.distributed_c10d._get_default_store()
            with select_gloo_interface(store, self.rank, self.size, TIMEOUT):
                self.group = self._dist.new_group(backend="gloo", timeout=TIMEOUT)

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value on rank 0; nothing on the others."""
        if self.size == 1:
            return [value]
        values: Any = [None] * self.size if self.rank == 0 else None
        self._dist.gather_object(value, values, dst=0, group=self.group)
        return values or []

    def broadcast[T](self, value: T) -> T:
        box = [value]
        if self.size > 1:
            self._dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def together[T](self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and return all the results. If it fails on one, it raises RankError on all."""
        result, failure = None, None
        try:
            result = work()
        except Exception as error:
            failure = error
        where = f" on rank {self.rank}" if self.size > 1 else ""
        outcomes: list[Any] = [(result, failure and f"{type(failure).__name__}{where}: {failure}")] * self.size
        if self.size > 1:
            self._dist.all_gather_object(outcomes, outcomes[0], group=self.group)
        for _, message in outcomes:
            if message:
                raise RankError(message) from failure
        return [value for value, _ in outcomes]

    def lead[T](self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 and give every rank its result, or its failure as a RankError."""
        return cast(T, self.together(lambda: work() if self.rank == 0 else None)[0])


class RankError(Exception):
    """Work that all ranks share failed on at least one."""

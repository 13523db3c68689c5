"""A team's collector: many runs, and among them a long, a wide and a troubled one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.filling import Feed
from benchmarks.serving import Served
from benchmarks.workload import LEVELS, rows
from monitor.store.columns import BLOCK_RECORDS
from tests.support import setup_record, step_record
from trainer_agent.protocol import HISTOGRAM_EDGES, HISTOGRAM_SIZE, WORST_SEQUENCES, Histogram, Reply

SAVE_EVERY = 10
CONFIG = {f"part_{part}": {f"setting_{number}": number / 7 for number in range(30)} for part in range(10)}


@dataclass(frozen=True)
class Size:
    runs: int
    # Of the long run, the wide one and the troubled one.
    steps: int
    series: int
    attempts: int

    def times(self, factor: int) -> "Size":
        return Size(*(factor * each for each in vars(self).values()))


USUAL = Size(runs=50, steps=10_000, series=450, attempts=10)


class Trainer:
    """Sends what the agent does in RL: scalars, histograms, worst sequences and checkpoints."""

    def __init__(self, served: Served, run_id: str, levels: dict[str, float] = LEVELS) -> None:
        self.run_id, self.step = run_id, 0
        self._served, self._rows = served, rows(2**62, levels, seed=len(run_id))
        rng = np.random.default_rng(0)
        bins = (np.searchsorted(HISTOGRAM_EDGES, rng.normal(0, 0.05, 4000)) for _ in range(23))
        self._counts = [np.bincount(each, minlength=HISTOGRAM_SIZE).tolist() for each in bins]
        logprobs = rng.uniform(-3, 0, 32).round(4).tolist()
        window = {"token_ids": list(range(32)), "sampler_logprobs": logprobs, "trainer_logprobs": logprobs[::-1]}
        self._worst = [window | {"gap": 0.6}]
        self._deleted: list[dict[str, Any]] = []
        self._begin(Feed(served, run_id))

    def train(self, steps: int, *, at_once: int = BLOCK_RECORDS, **factors: float) -> Reply:
        """`factors` multiply the series that they name."""
        for done in range(0, steps, at_once):
            reply = self.feed.send(*self._deleted, *self._records(min(at_once, steps - done), factors))
            released = (name for name, verdict in reply.verdicts.items() if not verdict.keep)
            self._deleted = [{"type": "checkpoint_gone", "id": name, "reason": "deleted"} for name in released]
        return reply

    def obey(self) -> None:
        """Carry out the one command that waits."""
        (order,) = self.feed.send().orders
        if order.action == "rollback":
            self.step = int(str(order.checkpoint_id).rpartition("-")[2])
            origin = {"parent_id": self.feed.attempt_id, "checkpoint_id": order.checkpoint_id, "command_id": order.id}
            self._begin(Feed(self._served, self.run_id, self.step, **origin))
        state = {"pause": "paused", "stop": "stopped"}.get(order.action, "running")
        self.feed.send({"type": "command", "id": order.id, "outcome": "applied"}, {"type": "state", "state": state})

    def _begin(self, feed: Feed) -> None:
        self.feed = feed
        feed.send(setup_record(on_critical="alert", config=CONFIG))

    def _records(self, steps: int, factors: dict[str, float]) -> Iterator[dict[str, Any]]:
        for _ in range(steps):
            self.step += 1
            row = next(self._rows)
            row |= {name: row[name] * factor for name, factor in factors.items()}
            histograms = dict.fromkeys(map(str, Histogram), self._counts[self.step % len(self._counts)])
            yield step_record(self.step, row, histograms=histograms, details={WORST_SEQUENCES: self._worst})
            if self.step % SAVE_EVERY == 0:
                yield self.feed.checkpoint(self.step)


@dataclass(frozen=True)
class Site:
    served: Served
    size: Size
    trainers: dict[str, Trainer]

    @property
    def incident(self) -> int:
        """The troubled run's latest."""
        return self.served.get("runs/troubled/incidents")["incidents"][-1]["id"]


def populate(served: Served, size: Size) -> Site:
    """Every run is still going. The last steps of the long one come singly, as they do in life."""
    layers = {f"grad_norm/by_layer/model.layers.{layer}": 0.05 for layer in range(size.series // 15)}
    extra = {f"task/{number}/score": 0.5 for number in range(size.series - len(LEVELS | layers))}
    long, wide = Trainer(served, "long"), Trainer(served, "wide", LEVELS | layers | extra)
    long.train(size.steps - 100)
    long.train(100, at_once=1)
    wide.train(1000, at_once=20)
    troubled = Trainer(served, "troubled")
    for attempt in range(size.attempts):
        if attempt:
            served.http.post("/api/v1/runs/troubled/rollback").raise_for_status()
            troubled.obey()
        troubled.train(120, at_once=40)
        troubled.train(20, at_once=10, grad_norm=200, reward=0.02, entropy=0.01)
    others = [Trainer(served, f"run-{number}") for number in range(size.runs - 3)]
    for each in others:
        each.train(60)
    return Site(served, size, {each.run_id: each for each in [long, wide, troubled, *others]})

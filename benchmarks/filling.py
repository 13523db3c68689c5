"""Filling a collector through its wire protocol, far sooner than trainers would."""

from array import array
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

from benchmarks.serving import Served
from benchmarks.workload import Row
from monitor.store.columns import BLOCK_RECORDS
from tests.support import Sender
from trainer_agent.delivery.client import Client


class Feed(Sender):
    """One attempt of a run."""

    def __init__(self, served: Served, run_id: str, branch_step: int = -1, **origin: Any) -> None:
        super().__init__(served, run_id, branch_step, **origin)
        self.client = Client(served.url, served.token)

    def send_rows(self, rows: Iterable[Row]) -> None:
        """As steps 1 and on. A larger table would become one large block, which is quicker to read than a real run."""
        rows, first = iter(rows), 1
        while table := list(islice(rows, BLOCK_RECORDS)):
            steps = list(range(first, first := first + len(table)))
            numbers = array("d", chain.from_iterable(row.values() for row in table)).tobytes()
            times = [1e9 + step for step in steps]
            self.send({"type": "table", "names": list(table[0]), "steps": steps, "times": times, "numbers": numbers})

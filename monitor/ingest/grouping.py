"""Letting the batches that arrive together share a transaction."""

import asyncio
import logging

from starlette.concurrency import run_in_threadpool

from monitor.ingest.intake import Intake
from trainer_agent.protocol import Batch, Reply

logger = logging.getLogger("steadyrun")

LARGEST_GROUP = 100
# The larger the last group was, the longer the next may gather. A collector with one batch at a time never waits.
GATHER_SECONDS_EACH = 0.004
LONGEST_GATHER_SECONDS = 0.05


class Grouping:
    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._waiting: list[tuple[Batch, asyncio.Future[Reply | None]]] = []
        self._worker: asyncio.Task[None] | None = None

    async def ingest(self, batch: Batch) -> Reply:
        reply: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((batch, reply))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await reply or await run_in_threadpool(self._intake.ingest, batch)

    async def _work(self) -> None:
        while self._waiting:
            group, self._waiting = self._waiting[:LARGEST_GROUP], self._waiting[LARGEST_GROUP:]
            replies: list[Reply | None] = [None] * len(group)
            try:
                replies = await run_in_threadpool(self._intake.ingest_together, [batch for batch, _ in group])
            except Exception:
                # Nothing was stored. Each now goes by itself, so that only the one at fault fails, and says why.
                logger.debug("A group of batches failed", exc_info=True)
            for (_, future), reply in zip(group, replies, strict=True):
                if not future.cancelled():
                    future.set_result(reply)
            if len(group) > 1 and len(self._waiting) < LARGEST_GROUP:
                await asyncio.sleep(min(GATHER_SECONDS_EACH * len(group), LONGEST_GATHER_SECONDS))

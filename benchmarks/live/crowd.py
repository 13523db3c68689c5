"""Many trainers' traffic from one thread. Their agents would take one of the two cores, and run elsewhere in life."""

import asyncio
import random
import re
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from tests.support import setup_record
from trainer_agent import Probe
from trainer_agent.delivery.client import pack
from trainer_agent.probe import Observations
from trainer_agent.protocol import INGEST_PATH, Reply
from trainer_agent.recording import Recorder

type Record = dict[str, Any]


def healthy_steps(number: int) -> list[Observations]:
    """All that a worker observes in an RL step of two updates."""
    import torch

    torch.manual_seed(0)
    probe, drained = Probe(), []
    for _ in range(number):
        old, mask, rewards = -torch.rand(64, 256), torch.ones(64, 256), torch.rand(64).round()
        sampled = old + 0.01 * torch.randn_like(old)
        probe.observe_rollout(sampler_logprobs=sampled, old_logprobs=old, mask=mask, rewards=rewards, groups=8)
        for _ in range(2):
            current = old + 0.05 * torch.randn_like(old)
            probe.observe_update(logprobs=current, old_logprobs=old, mask=mask, advantages=rewards, clip=(0.8, 1.28))
            probe.observe_gradients(0.2 + 0.05 * torch.rand(()).item(), max_norm=1.0)
        drained.append(probe.drain())
    return drained


def step_records(observed: list[Observations]) -> list[Record]:
    """As an agent makes them."""
    recorder, rng = Recorder(), random.Random(0)
    logged = ({"loss": [rng.gauss(0, 0.01)], "entropy": [rng.gauss(0.8, 0.02)]} for _ in observed)
    return [recorder.record(step, 0, [observed[step]], values) for step, values in enumerate(logged)]


class Trainer:
    """Does on the wire what an agent does: a step a second, heartbeats, polls, checkpoints and their deletion."""

    def __init__(self, run_id: str, records: list[Record]) -> None:
        self.run_id, self.step, self._records, self._rng = run_id, 0, records, random.Random(run_id)
        self._origin = {"run_id": run_id, "run_name": run_id, "attempt_id": run_id, "branch_step": -1}
        self._origin["started_at"] = time.time()
        self._save_every, self._sent = self._rng.randint(20, 80), 0

    async def run(self, url: str, token: str, done: Callable[[], bool]) -> None:
        await asyncio.sleep(self._rng.random())
        address = urlsplit(url)
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        head = f"POST {INGEST_PATH} HTTP/1.1\r\nHost: {address.netloc}\r\nAuthorization: Bearer {token}\r\n"
        records, started = [setup_record(), self._checkpoint("start")], time.monotonic()
        while not done():
            while self.step <= time.monotonic() - started:
                records += self._train()
            batch = {"origin": self._origin, "first": self._sent, "records": records, "heartbeat": {"idle_seconds": 0}}
            body = pack(batch)
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            answer = await reader.readuntil(b"\r\n\r\n")
            if not (length := re.match(rb"(?is)HTTP/1.1 200 .*content-length: (\d+)", answer)):
                raise RuntimeError(f"the collector answered {answer!r}")
            reply = Reply.model_validate_json(await reader.readexactly(int(length[1])))
            self._sent += len(records)
            released = [name for name, verdict in reply.verdicts.items() if not verdict.keep]
            records = [{"type": "checkpoint_gone", "id": name, "reason": "deleted"} for name in released]
            await asyncio.sleep(min(reply.poll_seconds, started + self.step - time.monotonic() + 1e-3))
        writer.close()

    def _train(self) -> list[Record]:
        self.step += 1
        step = self._rng.choice(self._records) | {"step": self.step, "time": time.time()}
        return [step] if self.step % self._save_every else [step, self._checkpoint("periodic")]

    def _checkpoint(self, kind: str) -> Record:
        place = {"id": f"step-{self.step}", "attempt_id": self.run_id, "step": self.step, "path": "/ckpt"}
        return {"type": "checkpoint", "kind": kind, "time": time.time(), "size": 1, "finite": True} | place


def train(url: str, token: str, run_ids: list[str], records: list[Record], done: Any) -> dict[str, int]:
    """Until the `done` event is set. Returns how far each run has come."""

    async def together() -> None:
        stop = asyncio.ensure_future(asyncio.to_thread(done.wait))
        await asyncio.gather(*(each.run(url, token, stop.done) for each in trainers))

    trainers = [Trainer(run_id, records) for run_id in run_ids]
    asyncio.run(together())
    return {each.run_id: each.step for each in trainers}

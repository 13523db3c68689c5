"""The thread that empties the spool, sends heartbeats and brings back the collector's replies."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

from trainer_agent.delivery.batches import PackedBatch
from trainer_agent.delivery.client import Client
from trainer_agent.delivery.spool import Spool
from trainer_agent.delivery.upload import send_oldest, upload_left_behind
from trainer_agent.errors import warn
from trainer_agent.protocol import INGEST_PATH, POLL_SECONDS, Heartbeat, Reply, Verdict

LONGEST_RETRY_SECONDS = 3.0
ADOPTION_SECONDS = 10


class Listener(Protocol):
    """Called on the sender's thread."""

    def heartbeat(self) -> Heartbeat | None: ...

    def receive(self, reply: Reply) -> None: ...


class Sender:
    """Without a listener it only uploads: the run gets no heartbeats and the collector issues no commands."""

    def __init__(
        self, client: Client, spool: Spool, run_id: str, listener: Listener | None, on_gap: Callable[[], None]
    ) -> None:
        self._client, self._spool, self._run_id, self._listener = client, spool, run_id, listener
        self._on_gap = on_gap
        self._changed = threading.Condition()
        self._wake = threading.Event()
        # An empty batch that follows the last one sent.
        self._poll: PackedBatch | None = None
        self._poll_seconds = POLL_SECONDS
        self._closed = self._away = self._adopted = self._sending = False
        self._progress = self._failures = 0
        self._verdicts: dict[str, Verdict] | None = None
        self._thread = threading.Thread(target=self._send_forever, name="steadyrun-sender", daemon=True)
        self._thread.start()

    def notify(self) -> None:
        """The spool has grown."""
        if not self._away:
            self._wake.set()

    def wait(self, patience: float, *, retry: bool = True) -> bool:
        with self._changed:
            if self._away and not retry:
                return False
            failures = self._failures
            if self._away:
                self._wake.set()
            while self._spool or self._sending or not self._adopted:
                progress, deadline = self._progress, time.monotonic() + patience
                while self._progress == progress:
                    if self._failures > failures or not self._changed.wait(deadline - time.monotonic()):
                        self._away = True
                        return False
            return True

    def earlier_verdicts(self, patience: float = 15) -> dict[str, Verdict] | None:
        """What the collector makes of the run's checkpoints, once it has all that earlier trainers left behind."""
        self.wait(patience)
        return self._verdicts

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join(1)

    def _send_forever(self) -> None:
        delay, reported = 0.0, None
        while not self._closed:
            self._wake.clear()
            try:
                self._send()
            except Exception as error:  # Nothing that goes wrong here may reach the trainer.
                problem = (type(error), getattr(error, "status", None))
                if problem != reported:
                    warn(f"{str(error).rstrip('.')}. The run is unguarded meanwhile; its data waits on disk.")
                delay, reported = min(2 * delay + 0.1, LONGEST_RETRY_SECONDS), problem
                with self._changed:
                    self._away, self._sending = True, False
                    self._failures += 1
                    self._changed.notify_all()
                self._wake.wait(delay)
            else:
                if reported:
                    warn("the collector is back")
                delay, reported = 0.0, None
                if not self._spool:
                    self._wake.wait(self._poll_seconds)
        self._spool.close()

    def _send(self) -> None:
        if not self._adopted:
            self._adopt()
        if self._spool:
            self._sending = True
            send_oldest(self._spool, self._deliver)
        elif self._poll and self._listener:
            self._deliver(self._poll, True)
        self._advance()

    def _adopt(self) -> None:
        """An earlier attempt's steps decide which checkpoints are healthy, so they go first."""
        deadline = time.monotonic() + ADOPTION_SECONDS
        upload_left_behind(self._client, self._run_id, any_url=True, progress=self._advance)
        # Someone else may be delivering them right now.
        while self._spool.siblings_wait() and time.monotonic() < deadline:
            time.sleep(0.1)
            upload_left_behind(self._client, self._run_id, any_url=True, progress=self._advance)
        self._verdicts = Reply.model_validate(self._client.request("GET", f"{INGEST_PATH}/{self._run_id}")).verdicts
        self._adopted = True

    def _deliver(self, batch: PackedBatch, caught_up: bool) -> None:
        heartbeat = self._listener.heartbeat() if self._listener and caught_up else None
        state = {"live": self._listener is not None, "caught_up": caught_up, "delayed": self._failures > 0}
        reply = self._client.send(batch.body(**state, heartbeat=heartbeat and heartbeat.model_dump()))
        self._poll, self._poll_seconds = PackedBatch(batch.origin, batch.end, []), reply.poll_seconds
        if reply.gap:
            self._on_gap()
        if self._listener:
            self._listener.receive(reply)

    def _advance(self) -> None:
        with self._changed:
            self._away = self._sending = False
            self._progress += 1
            self._changed.notify_all()

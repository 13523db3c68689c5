"""A collector to test against, and a hand-driven stand-in for a trainer."""

import secrets
import time

import httpx

from monitor.api.server import Server
from monitor.collector import Collector
from trainer_agent.delivery.client import Client

TOKEN = "test-token"


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Live:
    """`core` is the Collector and `http` an operator's client. `stop` and `start` keep the port and the database."""

    def __init__(self, database_url, rules_path=None, public_url=None):
        self.database_url, self.rules_path, self.public_url = database_url, rules_path, public_url
        self.port, self.server = 0, None

    def start(self):
        self.core = Collector(TOKEN, self.database_url, self.rules_path)
        self.server = Server(self.core, port=self.port, public_url=self.public_url).__enter__()
        self.port, self.url = self.server.port, self.server.url
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=30, verify=False)
        return self

    def stop(self):
        if self.server:
            self.http.close()
            self.server.__exit__()
            self.server = None

    __enter__ = start

    def __exit__(self, *_):
        self.stop()

    def get(self, run_id, part="", **params):
        """A run, or one of its parts. A list comes without its wrapper."""
        answer = self.http.get(f"/api/v1/runs/{run_id}/{part}".rstrip("/"), params=params).raise_for_status().json()
        return answer.get(part, answer) if part else answer

    def post(self, run_id, action, **body):
        return self.http.post(f"/api/v1/runs/{run_id}/{action}", json=body or None)

    def series(self, run_id, name, **params):
        return self.get(run_id, "series", name=name, **params)


class Sender:
    """Speaks the wire protocol for one attempt, so that a test decides what goes into each batch."""

    def __init__(self, live, run_id="run", branch_step=-1, **origin):
        self.client, self.run_id, self.sent = Client(live.url, TOKEN), run_id, 0
        self.attempt_id = secrets.token_hex(6)
        self.origin = {
            "run_id": run_id,
            "run_name": run_id,
            "attempt_id": self.attempt_id,
            "started_at": time.time(),
            "branch_step": branch_step,
        } | origin

    def send(self, *records, **fields):
        reply = self.client.send({"origin": self.origin, "first": self.sent, "records": list(records)} | fields)
        self.sent += len(records)
        return reply

    def checkpoint(self, step, kind="periodic", finite=True):
        fields = {"attempt_id": self.attempt_id, "step": step, "time": time.time(), "path": "/ckpt", "size": 1}
        return {"type": "checkpoint", "id": f"{self.attempt_id}-{step}", "kind": kind, "finite": finite} | fields


def setup_record(**fields):
    remedies = ["resync", "skip_data", "reseed", "scale_lr"]
    return {
        "type": "setup",
        "on_critical": "recover",
        "steerable": True,
        "restorable": True,
        "remedies": remedies,
    } | fields


def step_record(step, values, **fields):
    values = {name: value if isinstance(value, list) else [value] for name, value in values.items()}
    return {"type": "step", "step": step, "time": 1e9 + step, "values": values} | fields

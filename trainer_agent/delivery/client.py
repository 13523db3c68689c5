"""HTTP requests to the collector."""

import json
import os
from typing import Any
from urllib.parse import urlsplit

import msgpack

from trainer_agent.errors import CollectorError
from trainer_agent.home import find_token, home
from trainer_agent.protocol import DEFAULT_PORT, INGEST_PATH, Reply


def pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, default=str, unicode_errors="replace")
    return packed


class Client:
    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self.url = (url or os.environ.get("STEADYRUN_URL") or f"http://127.0.0.1:{DEFAULT_PORT}").strip().rstrip("/")
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.username:
            raise ValueError(f"the collector's URL should look like http://host:{DEFAULT_PORT}, with no token in it")
        self.home = home()
        self._token = token or find_token(self.home)
        # Not at the top, which keeps importing the agent quick, nor later, when it would hold up a step.
        import urllib3

        self._pool = urllib3.PoolManager(maxsize=2, retries=False, timeout=urllib3.Timeout(connect=3, read=30))

    def request(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        return json.loads(self._exchange(method, path, data, "application/json"))

    def send(self, batch: dict[str, Any] | bytes) -> Reply:
        """Deliver a `protocol.Batch`, given as plain data or already packed."""
        body = batch if isinstance(batch, bytes) else pack(batch)
        return Reply.model_validate_json(self._exchange("POST", INGEST_PATH, body, "application/msgpack"))

    def _exchange(self, method: str, path: str, body: bytes | None, content_type: str) -> bytes:
        import urllib3

        # A collector that starts after the trainer writes its token file only then.
        self._token = self._token or find_token(self.home)
        headers = {"Content-Type": content_type}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        try:
            response = self._pool.request(method, self.url + path, body=body, headers=headers, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            raise CollectorError(f"no answer from the collector at {self.url} ({error.__cause__ or error})") from error
        if response.status >= 300:
            raise CollectorError(_explain(response.status, response.data), response.status)
        return response.data


def _explain(status: int, body: bytes) -> str:
    try:
        return str(json.loads(body)["detail"])
    except (ValueError, KeyError, TypeError):
        return f"the collector answered with HTTP status {status}"

"""Serving the application on a port."""

import socket
import threading
import time
from typing import Self
from urllib.parse import quote, urlsplit

import uvicorn

from monitor.api.app import create_app
from monitor.collector import Collector
from trainer_agent.errors import SteadyrunError


class Server:
    """`run` serves until a signal comes; as a context manager it serves from a thread. Either closes the collector."""

    def __init__(self, collector: Collector, host: str = "127.0.0.1", port: int = 0, public_url: str | None = None):
        self.collector = collector
        public_url = _checked(public_url) if public_url else None
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise SteadyrunError(
                f"cannot listen on {host}:{port} ({error.strerror}); choose another with --port"
            ) from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port: int = self._socket.getsockname()[1]
        reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{reachable}]' if ':' in reachable else reachable}:{self.port}"
        self.public_url = public_url or self.url
        # No access log: the sign-in link has a token in it.
        options = {
            "log_level": "warning",
            "access_log": False,
            "timeout_keep_alive": 60,
            "timeout_graceful_shutdown": 2,
        }
        self._server = uvicorn.Server(uvicorn.Config(create_app(collector, public_url), **options))  # type: ignore[arg-type]
        self._thread = threading.Thread(target=self.run, name="steadyrun-server", daemon=True)

    def link(self, token: str, path: str = "/ui/") -> str:
        """A link that signs a browser in."""
        return f"{self.public_url}{path}?token={quote(token, safe='')}"

    def run(self) -> None:
        try:
            self._server.run([self._socket])
        finally:
            self._socket.close()
            self.collector.close()

    def __enter__(self) -> Self:
        self._thread.start()
        while not self._server.started:
            if not self._thread.is_alive():
                raise SteadyrunError("the server did not start")
            time.sleep(0.01)
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self._thread.join()


def _checked(public_url: str) -> str:
    """The URL as a browser writes it in an Origin header, and then its path."""
    try:
        parts = urlsplit(public_url.strip())
        default = parts.port == {"http": 80, "https": 443}[parts.scheme]
        if not parts.hostname or parts.query or parts.fragment or parts.username:
            raise ValueError
    except (KeyError, ValueError):
        raise SteadyrunError("the public URL should look like https://host/steadyrun, with no token in it") from None
    host = parts.netloc.rpartition(":")[0] if default else parts.netloc
    return f"{parts.scheme}://{host.lower()}{parts.path.rstrip('/')}"

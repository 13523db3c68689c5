"""Real server processes on the loopback interface."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

ROOT = Path(__file__).parent.parent
STEADYRUN = str(Path(sys.executable).with_name("steadyrun"))
TOKEN = "benchmark-token"


def wait_for[T](condition: Callable[[], T], what: str, seconds: float = 300, pause: float = 0.02) -> T:
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what}")
        time.sleep(pause)
    return answer


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)


@contextmanager
def listening(command: Sequence[str], port: int, env: Mapping[str, str]) -> Iterator[psutil.Process]:
    """Run a server from when it accepts connections on `port`, and then end it with its children."""
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT)

        def accepts() -> bool:
            if process.poll() is not None:
                output.seek(0)
                raise RuntimeError(f"{' '.join(command)} ended:\n{output.read().decode(errors='replace')}")
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_for(accepts, f"{command[0]} to listen")
            yield process
        finally:
            _end(process)


def _end(process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        children = process.children(recursive=True)
        process.terminate()
        with suppress(psutil.TimeoutExpired):
            process.wait(20)
        for each in [process, *children]:
            with suppress(psutil.NoSuchProcess):
                each.kill()


@dataclass(frozen=True)
class Served:
    """A `steadyrun serve` process. `http` is signed in, and `env` points a trainer or the CLI at it."""

    url: str
    home: Path
    env: dict[str, str]
    http: httpx.Client
    process: psutil.Process
    token: str = TOKEN

    def get(self, path: str, **params: Any) -> Any:
        """The JSON at `/api/v1/PATH`."""
        return self.http.get(f"/api/v1/{path}", params=params).raise_for_status().json()


@contextmanager
def serve(*options: str, home: Path | None = None) -> Iterator[Served]:
    """A collector with default settings and rules. Without `home`, its data is deleted at the end."""
    with ExitStack() as stack:
        home = home or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="steadyrun-bench-")))
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        env = {name: value for name, value in os.environ.items() if not name.startswith("STEADYRUN_")}
        # An installed package has its byte code, and a checkout should be timed with it too.
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        env |= {"STEADYRUN_HOME": str(home), "STEADYRUN_URL": url, "STEADYRUN_TOKEN": TOKEN}
        process = stack.enter_context(listening([STEADYRUN, "serve", "--port", str(port), *options], port, env))
        headers = {"Authorization": f"Bearer {TOKEN}"}
        http = stack.enter_context(httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=300))
        http.get("/healthz").raise_for_status()
        yield Served(url, home, env, http, process)

"""Real processes that start in milliseconds: forks of a server that has done the imports."""

import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from tests.support import wait_for

ROOT = Path(__file__).parents[2]
PRELOADED = (
    "torch._dynamo",
    "trainer_agent.recovery.torch_state",
    "tests.chaos.trainer",
    "tests.chaos.command",
    "monitor.api.server",
    "monitor.cli.app",
    "monitor.supervisor.supervisor",
    "sqlalchemy.dialects.sqlite",
    "urllib3",
)


class ForkServer:
    """When it ends, or its parent does, it kills what it started."""

    def __init__(self):
        command = [sys.executable, "-m", "tests.chaos.forks"]
        self._server = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._lock = threading.Lock()

    def ask(self, **request):
        with self._lock:
            print(json.dumps(request), file=self._server.stdin, flush=True)
            return json.loads(self._server.stdout.readline())

    def close(self):
        self._server.communicate()


class Process:
    """Calls a module's `main`, in a process group of its own. Its output comes through a pipe, so needs no disk."""

    def __init__(self, forks, fifo, module, arguments, environment):
        self._forks, self._status = forks, None
        # Lines of JSON are its journal. The others are what a person would read.
        self.journal, self.lines = [], []
        self.allowed = {0}
        self._heard = threading.Condition()
        os.mkfifo(fifo)
        self.pid = forks.ask(module=module, arguments=arguments, environment=environment, output=str(fifo))
        self._reader = threading.Thread(target=self._read, args=[fifo.open(errors="replace")], daemon=True)
        self._reader.start()

    @property
    def said(self):
        return "".join(self.lines)

    @property
    def status(self):
        """None while it runs; then its exit code, or minus its signal."""
        if self._status is None:
            self._status = self._forks.ask(poll=self.pid)
        return self._status

    def events(self, kind):
        return [each for each in self.journal if each["event"] == kind]

    def expect(self, kind, count=1, seconds=60):
        """Return the moment that the journal has this many more such events."""
        wanted = len(self.events(kind)) + count
        with self._heard:
            self._heard.wait_for(lambda: len(self.events(kind)) >= wanted, seconds)
        assert len(self.events(kind)) >= wanted, f"no {kind} came; status {self.status}\n{self.said[-3000:]}"

    def wait(self):
        wait_for(lambda: self.status is not None)
        self._signal_group(signal.SIGKILL)
        self._reader.join()
        return self.status

    def kill(self):
        self.allowed.add(-signal.SIGKILL)
        if self._status is None:
            self._signal_group(signal.SIGKILL)
        return self.wait()

    def _signal_group(self, number):
        if self._reader.is_alive() or self._status is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def _read(self, output):
        with output:
            for line in output:
                with self._heard:
                    if line.startswith('{"event"'):
                        self.journal.append(json.loads(line))
                    else:
                        self.lines.append(line)
                    self._heard.notify_all()


def note(event, **fields):
    """For the child: one line of its journal, in one write."""
    os.write(1, json.dumps({"event": event} | fields).encode() + b"\n")


def _serve():
    """Returns, in a child, what it is to do; in the server, None."""
    children = set()
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            children.discard(ended)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif answer := os.fork():
            children.add(answer)
        else:
            return request
        print(json.dumps(answer), flush=True)
    for pid in children:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    return None


def _become(module, arguments, environment, output):
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(output, os.O_WRONLY), 1)
    os.dup2(1, 2)
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.update(environment)
    # A shell ignores it for its background jobs, and that is inherited.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    importlib.import_module(module).main(**arguments)


if __name__ == "__main__":
    # torch imports it if it can, and at exit it would report the frozen objects as leaks.
    sys.modules["triton"] = None
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    if job := _serve():
        _become(**job)

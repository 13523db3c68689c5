"""The trainer's process. It stays in our process group, so a terminal or a scheduler treats it as it always would."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import psutil

from monitor.supervisor.output import Output
from monitor.supervisor.signals import ENDING

# How long a trainer may take to exit when asked, before it is killed.
GRACE_SECONDS = 60
# Listing a family reads the whole process table.
LISTING_SECONDS = 2


class Child:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], hear: Callable[[bytes], None]) -> None:
        """`hear` gets its output in whole lines, and must not block."""
        self._output = Output(hear)
        self._frozen: list[psutil.Process] = []
        self._thawer: subprocess.Popen[bytes] | None = None
        self._family: list[psutil.Process] = []
        self._next_listing = 0.0
        self._exited = threading.Event()
        # Its exit code, or minus the signal that ended it.
        self.status = 0
        try:
            self.pid = os.posix_spawnp(
                command[0],
                list(command),
                environment,
                file_actions=[(os.POSIX_SPAWN_DUP2, end, target) for target, end in self._output.child_ends.items()],
                setsigmask=[],
                setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # Python ignores these for itself.
            )
        finally:
            self._output.start()
        self._process = psutil.Process(self.pid)
        threading.Thread(target=self._reap, name="steadyrun-wait", daemon=True).start()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it has exited and its output has been passed on."""
        return self._exited.wait(seconds)

    def signalled(self, number: int, *, forward: bool) -> None:
        if forward:
            _send([self._process], number)
        if number in ENDING:
            self.thaw()

    def family(self) -> list[psutil.Process]:
        """It and its descendants. Once it has exited, those that it last had, which now have another parent."""
        if (family := _with_descendants(self._process)) and _alive(self._process):
            self._family = family
            return family
        return list(dict.fromkeys(each for left in self._family for each in _with_descendants(left)))

    def note_family(self, *, now: bool = False) -> None:
        """Call this often, so that what a crash leaves behind is known."""
        if now or time.monotonic() >= self._next_listing:
            self.family()
            self._next_listing = time.monotonic() + LISTING_SECONDS

    def freeze(self) -> None:
        self._stop_family()
        if not self._thawer:
            # Its input ends if we are killed, after which nobody else would let them go on.
            words = ["sh", "-c", 'read _; kill -CONT "$@"', "steadyrun", *(str(each.pid) for each in self._frozen)]
            self._thawer = subprocess.Popen(words, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def thaw(self) -> None:
        frozen, self._frozen = self._frozen, []
        thawer, self._thawer = self._thawer, None
        _send(frozen[::-1], signal.SIGCONT)
        if thawer:
            with thawer:
                thawer.kill()

    def end(self) -> None:
        """End it and all that it started, so that the devices are free and nothing more is written."""
        self._stop_family()
        family = list(self._frozen)
        _send(family, signal.SIGTERM)
        self.thaw()
        for _ in range(2):
            deadline = time.monotonic() + GRACE_SECONDS
            while (family := list(filter(_alive, family))) and time.monotonic() < deadline:
                time.sleep(0.05)
            _send(family, signal.SIGKILL)
        self.wait()

    def _stop_family(self) -> None:
        # Again until none is new, since a process may fork just before it stops.
        while new := [each for each in self.family() if each not in self._frozen]:
            self._frozen += new
            _send(new, signal.SIGSTOP)

    def _reap(self) -> None:
        self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self._output.finish()
        self._exited.set()


def _with_descendants(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def _send(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        # psutil refuses a number that has since gone to another process.
        with suppress(psutil.Error):
            process.send_signal(number)


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False

"""Delivering what is in memory before a SIGTERM that nobody handles ends the process.

A Python handler cannot run while the main thread hangs in a collective, which is just when jobs are cancelled. So the
work is done by a thread, which the signal wakes through `signal.set_wakeup_fd`. Whoever installs a handler later simply
replaces ours.
"""

import _signal
import ctypes
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# Well within the grace that torchrun, Slurm, Kubernetes and Docker give.
PATIENCE_SECONDS = 3


class _Handler(int):
    """Equal to SIG_DFL, so that libraries which look at the handler, or chain to it, do as they would without us.

    `signal` converts it to the real SIG_DFL both ways; `_signal` does not.
    """

    def __call__(self, number: int, frame: object) -> None:
        _watch.dying = True
        # The wakeup file may be an event loop's.
        with suppress(BlockingIOError):
            os.write(_watch.pipe, bytes([number]))


class _Watch:
    def __init__(self) -> None:
        self.farewells: list[Callable[[], object]] = []
        self.dying = False
        self.pipe = -1

    @property
    def armed(self) -> bool:
        return isinstance(_signal.getsignal(signal.SIGTERM), _Handler)

    def arm(self) -> None:
        # Only C sees a handler that C installed. A container's first process is immune by default, and must stay so.
        if _c_api().PyOS_getsig(signal.SIGTERM) or os.getpid() == 1:
            return
        if self.pipe < 0:
            heard, self.pipe = os.pipe()
            os.set_blocking(self.pipe, False)
            threading.Thread(target=self._listen, args=[heard], name="steadyrun-sigterm", daemon=True).start()
        _signal.signal(signal.SIGTERM, _Handler(signal.SIG_DFL))
        signal.siginterrupt(signal.SIGTERM, False)
        if (other := signal.set_wakeup_fd(self.pipe)) != -1:
            signal.set_wakeup_fd(other)

    def disarm(self) -> None:
        if self.armed:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self.pipe >= 0 and (other := signal.set_wakeup_fd(-1)) != self.pipe:
            signal.set_wakeup_fd(other)

    def _listen(self, heard: int) -> None:
        # Every signal that Python handles is written there.
        while not self.dying:
            if signal.SIGTERM in os.read(heard, 64) and self.armed:
                self.dying = True
        try:
            saying = threading.Thread(target=lambda: [each() for each in list(self.farewells)], daemon=True)
            saying.start()
            saying.join(PATIENCE_SECONDS)
        finally:
            # `signal.signal` is for the main thread alone.
            _c_api().PyOS_setsig(signal.SIGTERM, None)
            os.kill(os.getpid(), signal.SIGTERM)


def watch(farewell: Callable[[], object]) -> None:
    """Call `farewell` on another thread, for a limited time, and then die of the signal as the process would have."""
    if farewell not in _watch.farewells:
        _watch.farewells.append(farewell)
    if threading.current_thread() is threading.main_thread():
        _watch.arm()


def forget(farewell: Callable[[], object]) -> None:
    give_way()
    if farewell in _watch.farewells:
        _watch.farewells.remove(farewell)
    if not _watch.farewells and threading.current_thread() is threading.main_thread():
        _watch.disarm()


def give_way() -> None:
    """Never returns once the signal has come, so that the process ends by it and not by what follows from it."""
    if _watch.dying:
        threading.Event().wait()


def _c_api() -> Any:
    api = ctypes.PyDLL(None)
    api.PyOS_getsig.restype = ctypes.c_void_p
    return api


def _before_fork() -> None:
    # A child that is terminated at once would otherwise write to our pipe, and so end its parent.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] if _watch.pipe >= 0 else [])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    global _watch
    _watch.disarm()
    _watch = _Watch()
    _after_fork()


_watch, _forking = _Watch(), threading.local()
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)

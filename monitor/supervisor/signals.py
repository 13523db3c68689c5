"""Passing signals on to the trainer, and its way of ending back to whoever started us."""

import os
import resource
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# Schedulers use the others to announce a pre-emption.
PASSED = (*ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)


def hold() -> list[signal.Signals]:
    """Queue these signals for `listen`, before any thread starts. One that is ignored, as by nohup, stays so."""
    numbers = [number for number in PASSED if signal.getsignal(number) != signal.SIG_IGN]
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    return numbers


def listen(handle: Callable[[int, bool], None]) -> None:
    """Call `handle(number, forward)` for each signal. A terminal's keys have reached the trainer already."""
    numbers = hold()

    def receive() -> None:
        while True:
            info = signal.sigwaitinfo(numbers)
            typed = info.si_pid == 0 and info.si_code > 0 and info.si_signo in (signal.SIGINT, signal.SIGQUIT)
            handle(info.si_signo, not typed)

    threading.Thread(target=receive, name="steadyrun-signals", daemon=True).start()


def exit_like(status: int) -> NoReturn:
    """Exit with this code, or die of the signal that is its negative."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
        # As a container's first process, we are immune.
        os._exit(128 - status)
    sys.exit(status)

"""A small job that a scheduler ends, or that forks."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
import time

from tests.chaos.forks import note
from trainer_agent import Agent

STEPS = 200


def main(behaviour, handler=None, handler_first=False):
    asked = []

    def handle(number, frame):
        note("handled")
        # Frameworks look, in order to keep others' handlers working.
        assert earlier is signal.SIG_DFL
        asked.append(number)
        if handler == "exit":
            sys.exit(7)

    def install():
        return signal.signal(signal.SIGTERM, signal.SIG_IGN if handler == "ignore" else handle)

    earlier = install() if handler and handler_first else None
    with Agent("job", run_id="run") as agent:
        for step in agent.steps(STEPS + 5):
            agent.log({"x": step})
            if step == 1 and handler and not handler_first:
                earlier = install()
            if step == STEPS:
                {"terminated": _terminated, "hung": _hung, "async": _in_event_loop, "forks": _forks}[behaviour](agent)
            if asked:
                break
    sys.exit(3 if asked else 0)


def _terminated(agent):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.5)


def _in_event_loop(agent):
    async def wait():
        # This takes the wakeup file for the loop.
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
        os.kill(os.getpid(), signal.SIGTERM)
        await asyncio.sleep(60)

    asyncio.run(wait())


def _hung(agent):
    """Deep in C, as in a collective whose peer is stuck, where no Python handler can run."""
    import ctypes

    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    threading.Timer(0.01, note, ["hung"]).start()
    while True:
        libc.pthread_mutex_lock(mutex)


def _forks(agent):
    context = multiprocessing.get_context("fork")
    for _ in range(20):
        worker = context.Process(target=time.sleep, args=[60])
        worker.start()
        worker.terminate()
        worker.join()
        assert worker.exitcode == -signal.SIGTERM
    worker = context.Process(target=lambda: (agent.log({"x": -1}), agent.close()))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    # This one leaves through the `with` block and the exit handlers.
    if not (child := os.fork()):
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0

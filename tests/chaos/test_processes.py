"""A scheduler's SIGTERM, and forked workers."""

import os
import signal

import psutil
import pytest

from tests.chaos.job import STEPS
from tests.support import wait_for


def logged(world):
    return world.get("series", name="x")["values"]


@pytest.mark.parametrize(
    ("options", "status", "state", "steps"),
    [
        ({}, -signal.SIGTERM, "stopped", STEPS),
        pytest.param({"behaviour": "async"}, -signal.SIGTERM, "stopped", STEPS, marks=pytest.mark.chaos),
        ({"handler": "flag"}, 3, "finished", STEPS),
        pytest.param({"handler": "exit", "handler_first": True}, 7, "failed", STEPS, marks=pytest.mark.chaos),
        pytest.param({"handler": "ignore", "handler_first": True}, 0, "finished", STEPS + 5, marks=pytest.mark.chaos),
    ],
    ids=["no handler", "an event loop", "a later handler", "an earlier handler", "ignored"],
)
def test_sigterm_does_what_it_would_without_us_and_loses_nothing(world, options, status, state, steps):
    world.start_collector()
    job = world.spawn("job", **{"behaviour": "terminated"} | options)
    assert job.wait() == status, job.said
    assert len(job.events("handled")) == (status > 0)
    assert logged(world) == list(range(1, steps + 1))
    assert world.get()["state"] == state


@pytest.mark.chaos
def test_sigterm_ends_a_hung_trainer_while_the_collector_is_away(world):
    job = world.spawn("job", behaviour="hung")
    job.expect("hung")
    assert world.terminate(job) == -signal.SIGTERM
    world.start_collector()
    world.steadyrun("upload")
    assert logged(world) == list(range(1, STEPS + 1))
    assert (world.get()["state"], world.get()["state_detail"]) == ("stopped", "Ended by SIGTERM.")


@pytest.mark.chaos
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_that_is_preempted_again_and_again_loses_no_step(world, ranks):
    world.start_collector()
    for _ in range(6):
        trainer = world.start_trainer(ranks)
        trainer.expect("step", world.random.randint(1, 30))
        # A step is journalled just before it is logged.
        owed = [each["ticket"] for each in trainer.events("step")[:-1]]
        for rank in world.lives[-1]:
            rank.allowed |= {-signal.SIGTERM}
            os.kill(rank.pid, signal.SIGTERM)
        assert [rank.wait() for rank in world.lives[-1]] == [-signal.SIGTERM] * ranks, trainer.said
        world.steadyrun("upload")
        assert set(owed) <= set(world.get("series", name="ticket")["values"])
        assert world.get()["state"] == "stopped"
        world.check()


def test_forked_children_neither_speak_for_the_run_nor_end_it(world):
    world.start_collector()
    job = world.spawn("job", behaviour="forks")
    assert job.wait() == 0, job.said
    assert logged(world) == list(range(1, STEPS + 6))
    assert [each["message"] for each in world.get("events") if each["kind"] == "state"] == ["Finished."]


def freeze(trainer):
    """Stop it and its workers, and return those."""
    process = psutil.Process(trainer.pid)
    os.killpg(trainer.pid, signal.SIGSTOP)
    # A fork that is under way passes the SIGSTOP to its child, but not a SIGCONT that comes before it ends.
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
    return process.children()


def at_work(workers):
    """A worker starts a thread to hand over its first batch."""
    return workers and all(worker.num_threads() > 1 for worker in workers)


@pytest.mark.chaos
def test_loader_workers_that_outlive_their_trainer_hold_nothing(world):
    world.start_collector()
    trainer = world.start_trainer(workers=2)
    for _ in range(3):
        world.earn_checkpoint()
        assert world.outcome(world.command("rollback")) == "done"
        # Frozen, the workers cannot notice that their parent is gone. Between two passes there are none.
        while not at_work(freeze(trainer)):
            os.killpg(trainer.pid, signal.SIGCONT)
            trainer.expect("step")
        trainer.allowed.add(-signal.SIGKILL)
        os.kill(trainer.pid, signal.SIGKILL)
        wait_for(lambda: trainer.status)  # noqa: B023
        orphaned, trainer = trainer, world.start_trainer(workers=2)
        world.catch_up(trainer)
        orphaned.wait()
        world.check()
    world.finish(trainer)
    world.check()

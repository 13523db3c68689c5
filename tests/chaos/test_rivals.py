"""Two trainers claim one run."""

import os
import signal

import pytest

from tests.support import wait_for


@pytest.mark.chaos
def test_a_second_trainer_is_refused_the_folder_and_with_its_own_takes_the_run(world):
    world.start_collector()
    first = world.start_trainer()
    world.earn_checkpoint()
    refused = world.start_trainer()
    refused.allowed = {1}
    assert refused.wait() == 1
    assert "another trainer is using" in refused.said
    world.catch_up(first)
    assert (world.get()["attempt"], world.get()["state"]) == (1, "running")
    world.check()

    second = world.start_trainer(folder=world.folder / "other", home=world.folder / "other node")
    wait_for(lambda: "another trainer has taken over" in first.said)
    world.earn_checkpoint()
    kept = set(world.checkpoints.iterdir())
    assert world.outcome(world.command("rollback")) == "done"
    world.finish(first)
    assert (len(first.events("loaded")), len(second.events("loaded"))) == (0, 1)
    assert kept <= set(world.checkpoints.iterdir())
    assert world.get()["state"] == "running"
    world.finish(second)
    world.check()


@pytest.mark.chaos
def test_of_trainers_that_start_together_on_one_folder_one_trains(world):
    world.start_collector()
    for _ in range(3):
        rivals = [world.start_trainer() for _ in range(3)]
        wait_for(lambda: [each.status for each in rivals].count(1) == 2)  # noqa: B023
        (winner,) = [each for each in rivals if each.status is None]
        for each in rivals:
            each.allowed = {0} if each is winner else {1}
        world.catch_up(winner)
        winner.expect("step", 15)
        assert world.get()["state"] == "running"
        world.finish(winner)
        world.check()


@pytest.mark.chaos
def test_a_trainer_that_was_cut_off_does_not_take_the_run_back(world):
    """Its node was frozen, the scheduler requeued the job elsewhere, and then the node came back."""

    world.start_collector()
    first = world.start_trainer()
    world.earn_checkpoint()
    world.collector.kill()
    first.kill()
    # This attempt begins unheard.
    stale = world.start_trainer()
    stale.expect("step", 5)
    os.kill(stale.pid, signal.SIGSTOP)
    world.start_collector()
    second = world.start_trainer(folder=world.folder / "other", home=world.folder / "other node")
    world.earn_checkpoint()
    os.kill(stale.pid, signal.SIGCONT)
    wait_for(lambda: "taken over" in stale.said + second.said)
    assert "taken over" in stale.said
    world.catch_up(second)
    world.finish(stale)
    world.finish(second)
    world.check()

"""Slow, dropped and repeated requests."""

import pytest

from tests.chaos.proxy import FAULTS, Proxy
from tests.support import wait_for

ROUNDS = 5


@pytest.fixture
def proxy(world):
    with Proxy(int(world.url.rpartition(":")[2]), world.random.random()) as proxy:
        world.trainer_url = proxy.url
        yield proxy


@pytest.mark.chaos
def test_a_bad_network_loses_nothing_and_repeats_no_command(world, proxy):
    world.switch("confirm")
    world.start_collector()
    trainer = world.start_trainer()
    world.earn_checkpoint()
    proxy.faults = [*FAULTS, None, None]
    for _ in range(ROUNDS):
        for action in ("pause", "resume", "rollback"):
            assert world.outcome(world.command(action)) == "done"
        world.check()
    wait_for(lambda: all(proxy.dealt[fault] for fault in FAULTS))
    proxy.faults = [None]
    world.finish(trainer)
    world.steadyrun("upload")
    # Long after, every request comes once more.
    before = world.get()
    for request in world.random.sample(proxy.remembered, min(len(proxy.remembered), 100)):
        proxy.forward(request)
    assert [world.get()[key] for key in ("state", "step", "attempts")] == [
        "finished",
        before["step"],
        before["attempts"],
    ]
    assert len(trainer.events("loaded")) == ROUNDS
    world.check()


@pytest.mark.chaos
def test_a_collector_that_goes_silent_holds_up_neither_steps_nor_the_exit(world, proxy):
    world.start_collector()
    trainer = world.start_trainer()
    world.earn_checkpoint()
    proxy.faults = ["silence"]
    wait_for(lambda: proxy.dealt["silence"])
    trainer.expect("step", 50)
    world.finish(trainer)
    # The first request was still waiting when the trainer ended.
    assert proxy.dealt["silence"] == 1
    proxy.faults = [None]
    world.steadyrun("upload")
    world.check()

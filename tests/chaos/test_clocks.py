"""Clocks that disagree, or jump."""

import pytest

from tests.support import wait_for

DAY = 86400


@pytest.mark.chaos
@pytest.mark.parametrize("skew", [-DAY, DAY])
def test_a_wrong_clock_and_its_jumps_change_nothing(world, skew):
    world.start_collector()
    trainer = world.start_trainer(skew=skew)
    for jump in (-skew, skew, 0):
        world.earn_checkpoint()
        (world.switches / "jump").write_text(str(jump))
        assert world.outcome(world.command("rollback")) == "done"
        world.check()
        world.collector.kill()
        world.start_collector(skew=-jump)
    world.catch_up(trainer)
    assert (world.get()["state"], world.get("incidents")) == ("running", [])
    world.finish(trainer)
    world.check()


def test_attempts_keep_their_order_when_the_clock_goes_back_between_them(world):
    for skew in (DAY, 0, -DAY):
        trainer = world.start_trainer(skew=skew)
        trainer.expect("step", 12)
        world.finish(trainer)
    world.start_collector()
    world.steadyrun("upload")
    last = trainer.events("step")[-1]
    assert world.get("series", name="ticket")["values"][-1] == last["ticket"]
    assert (world.get()["state"], world.get()["step"], world.get()["attempt"]) == ("finished", last["step"], 3)
    world.check()


@pytest.mark.chaos
@pytest.mark.parametrize("ended", [False, True])
def test_a_late_spool_from_a_machine_with_a_fast_clock_does_not_take_the_run(world, ended):
    first_machine = world.folder / "first"
    trainer = world.start_trainer(home=first_machine, skew=DAY)
    trainer.expect("step", 12)
    world.finish(trainer)
    world.start_collector()
    trainer = world.start_trainer()
    wait_for(world.healthy)
    if ended:
        world.finish(trainer)
    attempt = world.get()["attempt"]
    world.steadyrun("upload", home=first_machine)
    assert world.get()["attempt"] == attempt
    if not ended:
        world.catch_up(trainer)
        world.finish(trainer)
    assert "taken over" not in trainer.said
    world.check()

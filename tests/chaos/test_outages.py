"""The collector, or its database, is away."""

import itertools
import signal

import pytest

from tests.support import wait_for


def poison(world, trainer, steps):
    world.switch("poison")
    wait_for(lambda: sum(each["skipped"] for each in trainer.events("step")) >= steps)
    world.switch("poison", False)


@pytest.mark.parametrize("steps", [60, pytest.param(1000, marks=pytest.mark.chaos)])
def test_a_failure_that_came_and_went_during_an_outage_rolls_nothing_back(world, steps):
    world.start_collector()
    trainer = world.start_trainer()
    world.earn_checkpoint()
    world.collector.kill()
    poison(world, trainer, 12)
    trainer.expect("step", steps, seconds=200)
    journal = trainer.events("step")
    for before, step in itertools.pairwise(journal):
        assert (step["digest"] == before["digest"]) == step["skipped"]

    world.start_collector()
    world.check()
    world.earn_checkpoint()
    world.finish(trainer)
    assert ("critical", "non_finite", "resolved") in [
        (each["severity"], each["cause"], each["status"]) for each in world.get("incidents")
    ]
    assert world.get("commands") == []
    world.check()


@pytest.mark.chaos
def test_a_failure_that_outlasts_an_outage_is_rolled_back_to_before_it(world):
    world.start_collector()
    trainer = world.start_trainer()
    world.earn_checkpoint()
    world.collector.kill()
    world.switch("poison")
    trainer.expect("step", 150)
    onset = next(each["step"] for each in trainer.events("step") if each["skipped"])
    world.start_collector()
    wait_for(lambda: trainer.events("loaded"))
    world.earn_checkpoint()
    world.finish(trainer)
    (load,) = trainer.events("loaded")
    assert onset - 15 < load["step"] < onset
    world.check()


@pytest.mark.chaos
def test_a_trainer_that_is_killed_again_and_again_during_an_outage_keeps_its_healthy_checkpoint(world):
    world.start_collector()
    trainer = world.start_trainer()
    world.earn_checkpoint()
    world.check()
    world.collector.kill()
    for _ in range(4):
        trainer.expect("step", world.random.randint(1, 30))
        trainer.kill()
        trainer = world.start_trainer()
    trainer.expect("step")
    world.start_collector()
    world.earn_checkpoint()
    world.finish(trainer)
    world.check()


@pytest.mark.chaos
def test_a_run_that_never_had_a_collector_is_uploaded_later(world):
    for _ in range(12):
        trainer = world.start_trainer()
        trainer.expect("saving", 2)
        trainer.expect("step", world.random.randint(1, 5))
        trainer.kill()
    trainer = world.start_trainer()
    trainer.expect("step", 20)
    world.finish(trainer)
    world.start_collector()
    assert world.steadyrun("upload") == "Delivered run.\n"
    assert "Nothing waits" in world.steadyrun("upload")
    assert (world.get()["state"], world.get()["step"]) == ("finished", trainer.events("step")[-1]["step"])
    assert world.healthy()
    world.check()


def test_a_checkpoint_never_counts_before_its_steps_are_on_disk(world):
    for step in (10, 20, 30, 40, None):
        job = world.spawn("sprinter", folder=str(world.checkpoints), die_after=step)
        assert job.wait() == (-signal.SIGKILL if step else 0), job.said
    world.start_collector()
    world.steadyrun("upload")
    assert world.get("series", name="x")["steps"] == list(range(1, 51))


@pytest.mark.chaos
def test_postgres_restarts_and_crashes_under_the_collector(world, postgres):
    world.switch("confirm")
    world.start_collector()
    trainer = world.start_trainer()
    world.earn_checkpoint()
    for mode in ("fast", "immediate", "immediate", "fast"):
        command = world.command("rollback")
        postgres("restart", "-m", mode)
        assert world.outcome(command) == "done"
        world.catch_up(trainer)
        world.check()
    assert world.outcome(world.command("pause")) == "done"
    postgres("stop", "-m", "immediate")
    assert "resume: done" in world.steadyrun("resume", "run", "--wait", 60)
    trainer.expect("step", 50)
    postgres("restart")
    world.catch_up(trainer)
    world.finish(trainer)
    assert len(trainer.events("loaded")) == 4
    world.check()

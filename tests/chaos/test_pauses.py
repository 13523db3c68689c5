"""A paused run, when its collector or its trainer goes away."""

import getpass
import os
import re
import shlex
import signal
import stat
import sys
from pathlib import Path

import pytest

from tests.support import wait_for


def pause(world, trainer):
    """Returns the file that its log line says to touch."""
    count = trainer.said.count("`touch ")
    assert world.outcome(world.command("pause")) == "done"
    wait_for(lambda: trainer.said.count("`touch ") > count)
    return Path(shlex.split(re.findall(r"`touch (.*)`", trainer.said)[-1])[0])


def stays_paused(world, trainer):
    """Through a whole restart of the collector, which takes the time of many steps."""
    steps = len(trainer.events("step"))
    world.collector.kill()
    world.start_collector()
    started = world.get()["seen_at"]
    wait_for(lambda: world.get()["seen_at"] > started)
    return len(trainer.events("step")) == steps and world.get()["state"] == "paused"


def trail(world):
    return [(each["action"], each["actor"], each["state"]) for each in world.get("commands")]


def test_a_run_that_a_rule_paused_is_resumed_and_stopped_without_the_collector(world):
    world.start_collector()
    trainer = world.start_trainer(on_critical="pause")
    world.earn_checkpoint()
    world.switch("poison")
    wait_for(lambda: world.get()["state"] == "paused")
    step = len(trainer.events("step"))
    world.collector.kill()
    assert "`steadyrun resume run`" in trainer.said
    assert "is paused on this machine" in world.steadyrun("resume", "run", home=world.folder / "elsewhere", code=2)
    assert len(trainer.events("step")) == step

    assert "resume: done" in world.steadyrun("resume", "chaos", "--reason", "it is only the data", "--wait", 60)
    assert "is paused on this machine" in world.steadyrun("resume", "run", code=2)
    world.start_collector()
    world.catch_up(trainer)
    world.catch_up(trainer)
    # The incident is still open, and does not pause the run again.
    assert (world.get()["state"], world.get()["severity"]) == ("running", "critical")
    local = f"{getpass.getuser()} (local)"
    assert trail(world) == [("pause", "steadyrun", "done"), ("resume", local, "done")]
    resume = world.get("commands")[1]
    assert (resume["reason"], resume["from_step"]) == ("it is only the data", step)
    assert local in [each["actor"] for each in world.get("events")]

    pause(world, trainer)
    world.collector.kill()
    assert "stop: done" in world.steadyrun("stop", "run", "--wait", 60)
    assert trainer.wait() == 0
    world.start_collector()
    world.steadyrun("upload")
    assert (world.get()["state"], trail(world)[-1]) == ("stopped", ("stop", local, "done"))
    assert not list((world.home / "paused").iterdir())
    world.check()


@pytest.mark.chaos
def test_a_request_ends_only_its_own_pause_and_only_for_its_own_account(world):
    world.start_collector()
    trainer = world.start_trainer(ranks=2)
    world.earn_checkpoint()
    first = pause(world, trainer)
    assert stat.S_IMODE(first.parent.stat().st_mode) == 0o700
    first.touch()
    world.catch_up(trainer)

    second = pause(world, trainer)
    first.parent.mkdir()
    first.touch()
    if os.geteuid() == 0:
        (foreign := second.with_name("foreign")).touch()
        os.chown(foreign, 12345, 12345)
        foreign.rename(second)
    assert stays_paused(world, trainer)
    world.command("resume")
    world.finish(trainer)
    world.check()


@pytest.mark.chaos
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_persons_pause_outlives_its_trainer(world, ranks):
    world.start_collector()
    trainer = world.start_trainer(ranks)
    world.earn_checkpoint()
    pause(world, trainer)
    for rank in world.lives[-1]:
        rank.allowed |= {1, -signal.SIGABRT}
        rank.kill()
    trainer = world.start_trainer(ranks)
    wait_for(lambda: (run := world.get())["attempt"] == 2 and run["state"] == "paused")
    world.collector.kill()
    assert not trainer.events("step")
    # The dead trainer's folder is there too, and must not be taken for a second one's.
    assert "resume: done" in world.steadyrun("resume", "run", "--wait", 60)
    trainer.expect("step")
    world.finish(trainer)
    world.start_collector()
    trainer = world.start_trainer(ranks)
    world.catch_up(trainer)
    world.finish(trainer)
    world.check()


@pytest.mark.chaos
@pytest.mark.parametrize("away", [False, True])
def test_a_rules_pause_outlives_its_trainer_only_while_no_rule_could_pause_it_again(world, away):
    world.start_collector()
    trainer = world.start_trainer(on_critical="pause")
    world.earn_checkpoint()
    world.switch("poison")
    wait_for(lambda: world.get()["state"] == "paused")
    world.terminate(trainer)
    world.switch("poison", False)
    if away:
        world.collector.kill()
    trainer = world.start_trainer(on_critical="pause")
    wait_for(lambda: trainer.events("paused") or trainer.events("step"))
    assert bool(trainer.events("paused")) == away
    if away:
        world.start_collector()
        wait_for(lambda: world.get()["state"] == "paused")
        world.command("resume")
    world.earn_checkpoint()
    world.finish(trainer)
    world.check()


@pytest.mark.chaos
def test_ctrl_c_ends_a_pause_with_its_trainer(world):
    world.start_collector()
    trainer = world.start_trainer()
    world.earn_checkpoint()
    pause(world, trainer)
    os.kill(trainer.pid, signal.SIGINT)
    assert trainer.wait() == -signal.SIGINT
    world.catch_up(world.start_trainer())


@pytest.mark.chaos
def test_a_supervised_trainer_stays_paused_over_a_requeue_and_is_resumed_without_the_collector(world):
    saves = str(world.folder / "saves")
    words = ["run", "--run-id", "run", "--checkpoints", saves, "--", sys.executable, "-m", "tests.chaos.plain", saves]
    world.start_collector()
    job = world.spawn("command", words=words)
    wait_for(world.healthy)
    pause(world, job)
    job.kill()
    job = world.spawn("command", words=words)
    wait_for(lambda: (run := world.get())["attempt"] == 2 and run["state"] == "paused")
    step = world.get()["step"]
    world.collector.kill()
    assert "resume: done" in world.steadyrun("resume", "run", "--wait", 60)
    world.start_collector()
    wait_for(lambda: (run := world.get())["state"] == "running" and run["step"] > step + 20)
    pause(world, job)
    world.collector.kill()
    assert "stop: done" in world.steadyrun("stop", "run", "--wait", 60)
    assert job.wait() == 0
    world.start_collector()
    world.steadyrun("upload")
    assert [(action, actor.endswith("(local)")) for action, actor, _ in trail(world)] == [
        ("pause", False),
        ("resume", True),
        ("pause", False),
        ("stop", True),
    ]
    assert world.get()["state"] == "stopped"

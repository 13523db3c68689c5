"""SIGKILL at seeded moments. Where each kill landed is read afterwards, from what the victim left."""

import signal
import time

import pytest

SAVE, RESTART, TRAINING = "during a save", "during a restart", "while training"
ROLLBACK, LOAD = "during a rollback, before its load", "during a rollback, in or after its load"


def rounds(quick, full, times):
    """A short round for `make test`, and long ones that differ by their seeds."""
    long_ones = [pytest.param(full, marks=pytest.mark.chaos, id=f"round{number}") for number in range(times)]
    return pytest.mark.parametrize("count", [pytest.param(quick, id="quick"), *long_ones])


def aim(world, trainer, moment):
    """Return at about that moment."""
    if moment == RESTART:
        time.sleep(world.random.uniform(0, 0.15))
        return
    world.catch_up(trainer)
    if moment == SAVE:
        trainer.expect("saving")
        time.sleep(world.random.uniform(0, 0.015))
    elif moment in (ROLLBACK, LOAD):
        world.command("rollback")
        watch_for(lambda: is_loading(trainer) if moment == LOAD else is_rolling_back(trainer))
        time.sleep(world.random.uniform(0, 0.015))
    else:
        time.sleep(world.random.uniform(0, 0.3))


def watch_for(condition):
    """Sharper than `wait_for`."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.001)


def is_rolling_back(trainer):
    return "rollback after step" in trainer.said


def is_loading(trainer):
    kinds = [each["event"] for each in trainer.journal]
    return "loading" in kinds[kinds.index("step") :]


def landing(world, trainer):
    if not trainer.events("step"):
        return RESTART
    if is_rolling_back(trainer) and "restored step" not in trainer.said:
        return LOAD if is_loading(trainer) else ROLLBACK
    # A folder that is half deleted is listed too, but the collector has heard of that one.
    unfinished = set(world.ledger()["partial"]) - {each["id"] for each in world.get("checkpoints")}
    return SAVE if unfinished else TRAINING


def kill_trainers(world, kills, count, ranks):
    world.switch("confirm")
    world.start_collector()
    world.start_trainer(ranks)
    world.earn_checkpoint()
    who = "the trainer" if ranks == 1 else "one rank of two"
    moments = [SAVE, LOAD, RESTART, TRAINING, ROLLBACK]
    while (missed := [each for each in (SAVE, LOAD) if not kills[who, each]]) or kills.total() < count:
        assert kills.total() < count + 30, f"no kill landed {missed}"
        life = world.lives[-1]
        aim(world, life[0], moments[kills.total() % 5] if kills.total() < count else missed[0])
        assert life[kills.total() % ranks].kill() == -signal.SIGKILL
        for rank in life:
            # The survivor must end by itself, with gloo's error. Before the ranks have met, the launcher ends it.
            rank.allowed |= {1, -signal.SIGABRT} if ranks > 1 else set()
            assert rank.wait() if rank.journal else rank.kill()
        kills[who, landing(world, life[0])] += 1
        world.check()
        world.start_trainer(ranks)
    world.earn_checkpoint()
    world.finish(world.lives[-1][0])
    world.check()
    assert world.get()["state"] == "finished"
    assert {path.name for path in world.checkpoints.glob("*-*")} == set(world.ledger()["committed"])


@rounds(quick=3, full=20, times=4)
def test_the_trainer_is_killed(world, kills, count):
    kill_trainers(world, kills, count, ranks=1)


@rounds(quick=2, full=16, times=3)
def test_one_rank_of_two_is_killed(world, kills, count):
    kill_trainers(world, kills, count, ranks=2)


@rounds(quick=2, full=16, times=3)
def test_the_collector_is_killed(world, kills, count):
    world.switch("confirm")
    world.start_collector()
    trainer = world.start_trainer()
    world.earn_checkpoint()
    for number in range(count):
        actions = [["rollback"], ["pause", "resume"], [], []][number % 4]
        commands = [world.command(action) for action in actions]
        time.sleep(world.random.uniform(0, 0.05 if commands else 0.3))
        world.collector.kill()
        kills["the collector", f"just after a {actions[0]} command" if commands else "while taking steps"] += 1
        world.start_collector()
        assert [world.outcome(each) for each in commands] == ["done"] * len(commands)
        world.catch_up(trainer)
        world.check()
    world.finish(trainer)
    world.check()
    assert len(trainer.events("loaded")) == len(range(0, count, 4))

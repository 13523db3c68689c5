"""The checkpoint folder: restarts, retention and failures to save. None of it needs torch."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from tests.agent.training import Operator
from trainer_agent import Agent, RecoveryError, SteadyrunError

KILLED = """
import math, os, signal, sys
from trainer_agent import Agent

agent = Agent("test", on_critical="alert", wait_for_verdict=True)
agent.checkpoints(sys.argv[1], every=10, save=lambda path: (path / "step").write_text(str(agent.step)), load=print)
for step in agent.steps(100):
    agent.observe_gradients(math.nan if step >= 38 else 1.0)
    if step == 53:
        print(agent.run_id, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
assert "torch" not in sys.modules
"""


def counting(folder, every=10, **options):
    """An agent whose whole state is the step. `loaded` lists what was restored."""
    agent, loaded = Agent("test", wait_for_verdict=True, **options), []
    agent.checkpoints(
        folder,
        every=every,
        save=lambda path: (path / "step").write_text(str(agent.step)),
        load=lambda path: loaded.append(int((path / "step").read_text())),
    )
    return agent, loaded


def run(folder, total, **options):
    agent, loaded = counting(folder, **options)
    with agent:
        return agent, loaded, list(agent.steps(total))


def saved_steps(folder):
    return sorted(int((path / "step").read_text()) for path in folder.glob("step-*") if (path / "step").exists())


@pytest.mark.parametrize("outage", [False, True])
def test_a_killed_trainer_continues_its_run_from_a_healthy_checkpoint(collector, tmp_path, outage):
    if outage:
        collector.stop()
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "ckpt"], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert 50 in saved_steps(tmp_path / "ckpt")
    if outage:
        collector.start()

    agent, loaded, steps = run(tmp_path / "ckpt", 60)
    assert agent.run_id == killed.stdout.strip()
    assert (loaded, steps) == ([30], list(range(31, 61)))
    assert [each["branch_step"] for each in collector.get(agent.run_id)["attempts"]] == [-1, 30]
    assert collector.series(agent.run_id, "time/step")["steps"] == list(range(1, 61))
    assert collector.get(agent.run_id, "commands") == []


def test_a_restart_while_the_collector_is_away_goes_by_its_last_word(collector, tmp_path):
    run(tmp_path / "ckpt", 32)
    collector.stop()
    assert run(tmp_path / "ckpt", 40)[1] == [20]


def test_a_run_that_no_collector_ever_saw_continues_from_its_newest(tmp_path):
    run(tmp_path / "ckpt", 32)
    assert saved_steps(tmp_path / "ckpt") == [0, 10, 20, 30]
    assert run(tmp_path / "ckpt", 40)[1] == [30]


def test_a_restart_does_not_undo_a_rollback(collector, tmp_path):
    agent, _ = counting(tmp_path / "ckpt")
    with agent:
        operator = Operator(collector, agent)
        for step in agent.steps(50):
            if agent.rollbacks:
                break
            if step == 28:
                operator.at(28, "rollback", checkpoint_id=operator.checkpoint(10)["id"])
    assert 20 in saved_steps(tmp_path / "ckpt")
    assert run(tmp_path / "ckpt", 15)[1] == [10]


def test_a_restart_passes_over_a_damaged_checkpoint_and_refuses_when_all_are(collector, tmp_path):
    folder = tmp_path / "ckpt"
    run(folder, 26)
    next(folder.glob("step-000020-*/step")).write_text("21")
    assert run(folder, 12)[1] == [10]
    for path in folder.glob("step-*"):
        shutil.rmtree(path)
    with pytest.raises(RecoveryError, match="nothing healthy and intact"):
        run(folder, 12)


def test_a_new_database_picks_the_run_up_and_can_roll_it_back(collector, tmp_path):
    run(tmp_path / "ckpt", 26)
    collector.stop()
    collector.database_url = f"sqlite:///{tmp_path / 'new.db'}"
    collector.start()
    agent, loaded = counting(tmp_path / "ckpt")
    with agent:
        operator = Operator(collector, agent)
        for _ in agent.steps(28):
            operator.at(27, "rollback")
    assert loaded == [20, 20]


def test_retention_thins_its_own_checkpoints_and_touches_nothing_else(collector, tmp_path):
    folder = tmp_path / "ckpt"
    foreign = folder / "step-000004-deadbeef"
    foreign.mkdir(parents=True)
    agent, _, _ = run(folder, 100, every=2)
    kept = saved_steps(folder)
    assert kept[0] == 0
    assert {94, 96, 98, 100} <= set(kept)
    assert len(kept) <= 14
    assert any(20 <= step <= 70 for step in kept)
    assert foreign.is_dir()
    assert [each["step"] for each in collector.get(agent.run_id, "checkpoints", deleted=False)] == kept


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_save_costs_one_warning_and_leaves_nothing_behind(collector, tmp_path, caplog, background):
    def save(path):
        (path / "step").write_text(str(agent.step))
        if agent.step in (10, 20):
            error, future = OSError(errno.ENOSPC, "No space left on device"), Future()
            if not background:
                raise error
            future.set_exception(error)
            return future
        return None

    with Agent("test") as agent:
        agent.checkpoints(tmp_path / "ckpt", save=save, load=print)
        assert len(list(agent.steps(32))) == 32
    assert saved_steps(tmp_path / "ckpt") == [0, 30]
    assert caplog.text.count("No space left") == 1
    assert any("No space left" in each["message"] for each in collector.get(agent.run_id, "events"))


def test_it_does_not_start_a_save_that_cannot_fit(collector, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    run(tmp_path / "ckpt", 25)
    assert saved_steps(tmp_path / "ckpt") == [0]
    assert "out of space" in caplog.text


def test_a_save_that_was_cut_off_is_cleared_and_not_restored(collector, tmp_path):
    folder = tmp_path / "ckpt"
    run(folder, 16)
    ledger = json.loads((folder / "steadyrun.json").read_text())
    (folder / "steadyrun.json").write_text(json.dumps(ledger | {"partial": ["step-000020-cut"]}))
    (folder / "step-000020-cut").mkdir()
    assert run(folder, 12)[1] == [10]
    assert not (folder / "step-000020-cut").exists()


def test_a_folder_has_one_trainer_and_one_run(collector, tmp_path):
    agent, _ = counting(tmp_path / "ckpt")
    with agent, pytest.raises(SteadyrunError, match="another trainer is using"):
        counting(tmp_path / "ckpt")
    with pytest.raises(SteadyrunError, match=f"belongs to run {agent.run_id}"):
        counting(tmp_path / "ckpt", run_id="other")


def test_a_damaged_ledger_is_an_error_and_deletes_nothing(tmp_path):
    run(tmp_path / "ckpt", 10)
    (tmp_path / "ckpt" / "steadyrun.json").write_text("{")
    with pytest.raises(SteadyrunError, match="damaged"):
        counting(tmp_path / "ckpt")
    assert saved_steps(tmp_path / "ckpt") == [0, 10]


def test_values_logged_before_the_loop_do_not_hide_a_continued_run(collector, tmp_path):
    run(tmp_path / "ckpt", 16)
    agent, _ = counting(tmp_path / "ckpt")
    with agent:
        agent.log({"parameters": 7}, step=0)
        list(agent.steps(18))
    assert len(collector.get(agent.run_id)["attempts"]) == 2
    assert collector.series(agent.run_id, "parameters") == {"steps": [0], "values": [7]}
    assert collector.series(agent.run_id, "time/step")["steps"] == list(range(1, 19))

"""Rollbacks and requeues, with a small trainer that behaves like verl or NeMo-RL."""

import re
import sys
from contextlib import suppress

import psutil
import pytest

from tests.supervisor.running import gone, kill, supervised, until
from tests.support import wait_for

pytestmark = pytest.mark.timeout(90)


def trainer(tmp_path, style, *words, options=()):
    folder = tmp_path / "saves"
    return [
        "--checkpoints",
        folder,
        *options,
        "--",
        sys.executable,
        "-m",
        "tests.supervisor.trainer",
        style,
        folder,
        *words,
    ]


def launches(job):
    return [(int(step), weights) for step, weights in re.findall(r"resumed from (\d+) with (\w+)", job.err)]


@pytest.mark.parametrize(("style", "series"), [("verl", "rollout_corr/k3_kl"), ("nemo", "Generation KL Error")])
def test_it_goes_back_to_a_checkpoint_that_rotation_removed(tmp_path, collector, style, series):
    with supervised(tmp_path, *trainer(tmp_path, style, "--fault", 38, "--wait", 52)) as job:
        assert job.wait() == 0
    assert launches(job) == [(0, "sound"), (30, "sound")]
    (command,) = collector.get(job.run_id, "commands")
    assert (command["action"], command["state"], command["remedies"]["resync"]) == ("rollback", "done", True)
    gaps = collector.series(job.run_id, series)
    assert gaps["steps"] == list(range(1, 61))
    assert max(gaps["values"]) < 1e-3
    # The broken checkpoint is out of the way, not gone.
    assert "broken" in [path.read_text() for path in (tmp_path / "saves/_steadyrun/abandoned").rglob("model*")]


def test_a_trainer_that_crashes_on_the_fault_is_rescued_from_its_log_file(tmp_path, collector):
    log = tmp_path / "metrics.jsonl"
    log.write_text('{"step": 900, "data": {"actor/grad_norm": 5.0}}\n')
    words = trainer(tmp_path, "verl", "--fault", 38, "--crash", 45, "--log", log, options=["--log", log])
    # A script that leaves its server behind if the trainer fails. The relaunch must not find the old one running.
    script = 'sleep 60 & echo $! >> "$0"; "$@" && kill $!'
    words[words.index("--") + 1 : words.index("--") + 1] = ["sh", "-c", script, tmp_path / "servers"]
    with supervised(tmp_path, *words) as job:
        assert job.wait() == 0
    with suppress(psutil.NoSuchProcess):
        assert gone(psutil.Process(int((tmp_path / "servers").read_text().split()[0])))
    assert launches(job) == [(0, "sound"), (30, "sound")]
    assert collector.series(job.run_id, "actor/grad_norm")["steps"] == list(range(1, 61))


def test_a_requeued_job_continues_the_run_from_before_the_damage(tmp_path, collector):
    words = trainer(tmp_path, "verl", "--fault", 38, "--wait", 45, options=["--on-critical", "alert"])
    with supervised(tmp_path, *words) as first:
        until(collector, first.run_id, lambda run: run["step"] == 45)
        wait_for(lambda: "tainted" in [each["health"] for each in collector.get(first.run_id, "checkpoints")], 10)
        with supervised(tmp_path, *words) as rival:
            assert rival.wait() == 2
        assert "another trainer is using" in rival.err
        kill(first.process)
    with supervised(tmp_path, *words) as second:
        assert second.wait() == 0
    assert (second.run_id, launches(second)) == (first.run_id, [(30, "sound")])
    assert collector.series(first.run_id, "actor/grad_norm")["steps"] == list(range(1, 61))


def test_without_a_collector_it_trains_bounds_its_copies_and_reports_later(tmp_path, collector):
    collector.stop()
    with supervised(tmp_path, *trainer(tmp_path, "nemo", "--crash", 55, "--unjudged")) as first:
        assert first.wait() == 3
    assert len(list((tmp_path / "saves/_steadyrun").glob("kept-*"))) == 3
    collector.start()
    with supervised(tmp_path, *trainer(tmp_path, "nemo")) as second:
        assert second.wait() == 0
    assert launches(second) == [(50, "sound")]
    assert collector.series(first.run_id, "Avg Reward")["steps"] == list(range(1, 61))


def test_a_trainer_that_does_not_resume_is_not_left_to_start_over(tmp_path, collector):
    with supervised(tmp_path, *trainer(tmp_path, "verl", "--fault", 38, "--wait", 45, "--forget")) as job:
        assert job.wait() != 0
    assert "did not resume from step 30" in job.err
    assert collector.get(job.run_id)["state"] == "failed"


def test_a_checkpoint_that_was_written_over_is_not_restored(tmp_path, collector):
    with supervised(tmp_path, *trainer(tmp_path, "verl", "--wait", 18)) as job:
        until(collector, job.run_id, lambda run: run["step"] == 18)
        wait_for(lambda: collector.get(job.run_id, "checkpoints"), 10)
        next((tmp_path / "saves/global_step_10").rglob("model*")).write_text("something else")
        for action in ("rollback", "pause"):
            collector.post(job.run_id, action).raise_for_status()
        wait_for(lambda: {each["state"] for each in collector.get(job.run_id, "commands")} == {"failed"}, 10)
        assert job.process.poll() is None
    assert "missing or damaged" in job.err
    assert "freezing this process would not hold it" in job.err
    assert launches(job) == [(0, "sound")]

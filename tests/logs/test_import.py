import json
import signal
import subprocess
import sys

import pytest

from monitor.logs import upload
from tests.logs.samples import events, jsonl, run, table, verl_console, write
from tests.support import wait_for


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(upload, "BATCH_VALUES", 50)


@pytest.fixture
def send(cli, collector):
    def send(*arguments):
        result = cli("import", *arguments)
        assert result.exit_code == 0, result.stderr
        return result.stdout.split()[-1]

    return send


def stored(collector, run_id, key="reward"):
    series = collector.series(run_id, key)
    return list(zip(series["steps"], series["values"], strict=True))


def rewards(rows):
    return [(row["step"], row["reward"]) for row in rows]


def runs(collector):
    return collector.http.get("/api/v1/runs").json()["runs"]


def test_an_import_gives_the_incidents_that_analyze_does(cli, collector, send, tmp_path):
    rows = run(breaks_at=40)
    path = write(tmp_path, "night.csv", table(rows[::-1], "step,gn,reward"))
    run_id = send(path, "--map", "gn=grad_norm")
    assert [(each["name"], each["state"], each["step"]) for each in runs(collector)] == [("night", "finished", 60)]
    assert stored(collector, run_id) == rewards(rows)
    expected = json.loads(cli("analyze", "--json", path, "--map", "gn=grad_norm").stdout)["incidents"][-1]
    [incident] = collector.get(run_id, "incidents")
    assert {name: incident[name] for name in expected} == expected
    assert collector.get(run_id, "commands") == []


def test_importing_again_adds_only_what_is_new(collector, send, tmp_path):
    first, second = run(1, 90), run(71, 100, seed=1)
    ids = set()
    for rows, kept in [
        (first[:30], first[:30]),
        (first[:30], first[:30]),
        (first[:31], first[:31]),
        (first, first),
        (first + second[:20], first[:70] + second[:20]),
        (first + second, first[:70] + second),
        (first + second, first[:70] + second),
    ]:
        ids.add(run_id := send(write(tmp_path, "a.log", verl_console(rows))))
        assert stored(collector, run_id, "critic/score/mean") == rewards(kept)
        assert collector.get(run_id)["state"] == "finished"
    assert len(ids) == 1
    assert len(collector.get(run_id)["attempts"]) == 2
    assert not [event for event in collector.get(run_id, "events") if event["kind"] == "gap"]


def test_another_run_in_the_same_file_is_another_run(collector, send, tmp_path):
    first, second = run(), run(1, 1) + run(2, 70, seed=1)
    ids = [send(write(tmp_path, "a.jsonl", jsonl(rows))) for rows in (first, second, second)]
    assert ids[0] != ids[1] == ids[2]
    assert [stored(collector, run_id) for run_id in ids[:2]] == [rewards(first), rewards(second)]


def test_odd_keys_and_values_arrive(collector, send, tmp_path):
    rows = [{"step": 1, "loss": float("nan"), "a\nb": 1, "": 2, "x" * 300: 3}]
    run_id = send(write(tmp_path, "a.jsonl", jsonl(rows)))
    assert (stored(collector, run_id, "loss"), stored(collector, run_id, "a?b")) == ([(1, "NaN")], [(1, 1)])


def test_failures_are_reported_and_create_no_run(cli, collector, tmp_path, monkeypatch):
    good = write(tmp_path, "events.out.tfevents.1", events(run()))
    assert cli("import", write(tmp_path, "a.jsonl", '{"step": 1, "x": 1}')).exit_code == 2
    assert cli("import", good, "--url", "nowhere").exit_code == 2
    monkeypatch.setenv("STEADYRUN_TOKEN", "wrong")
    assert cli("import", good).exit_code == 2
    assert runs(collector) == []
    collector.stop()
    result = cli("import", good)
    assert (result.exit_code, "no answer from the collector" in result.stderr) == (2, True)


def test_following_outlasts_torn_lines_an_outage_and_a_rewritten_file(collector, tmp_path):
    first, second = run(1, 40), run(31, 50, seed=1)
    text, path = jsonl(first), write(tmp_path, "a.jsonl", "")
    torn = len(jsonl(first[:10])) + 30
    command = [sys.executable, "-m", "monitor.cli", "import", path, "--follow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as follower:
        try:
            assert "Waiting" in follower.stderr.readline()
            path.write_text(text[:torn])
            run_id = wait_for(lambda: runs(collector))[0]["id"]
            assert stored(collector, run_id) == rewards(first[:10])
            assert collector.get(run_id)["state"] == "running"

            collector.stop()
            with path.open("a") as file:
                file.write(text[torn:])
            assert any("trying again" in line for line in follower.stderr)
            collector.start()
            wait_for(lambda: stored(collector, run_id) == rewards(first))

            path.write_text(jsonl(second))
            wait_for(lambda: stored(collector, run_id) == rewards(first[:30] + second))
            follower.send_signal(signal.SIGINT)
            assert follower.wait(30) == 0
        finally:
            follower.kill()
    assert collector.get(run_id)["state"] == "finished"

import json
import os
import stat
import subprocess
import sys
import threading

import httpx
import pytest

from monitor.cli import main
from tests.support import Sender, setup_record, wait_for
from trainer_agent import Agent
from trainer_agent.home import home


@pytest.fixture
def steadyrun(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["steadyrun", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, "".join(capsys.readouterr())

    return run


def test_a_run_is_steered_from_the_shell(collector, steadyrun, tmp_path):
    def train():
        with agent:
            for _ in agent.steps(10**6):
                pass

    agent = Agent("my run", wait_for_verdict=True)
    agent.checkpoints(tmp_path / "ckpt", every=5, save=lambda path: None, load=lambda path: None)
    agent.remedies(reseed=lambda seed: None)
    trainer = threading.Thread(target=train, daemon=True)
    trainer.start()
    wait_for(lambda: agent.step > 12)

    assert steadyrun("pause", "my run", "--wait", "60") == (0, "pause: done.\n")
    assert json.loads(steadyrun("runs", "--json")[1])["runs"][0]["state"] == "paused"
    assert "the last healthy one" in steadyrun("checkpoints", agent.run_id)[1]
    assert "Would go back" in steadyrun("rollback", "my run", "--dry-run")[1]
    code, said = steadyrun("rollback", "my run", "--remedy", "resync")
    assert (code, "offers no resync" in said) == (2, True)
    assert "(reseed): done" in steadyrun("rollback", "my run", "--remedy", "reseed", "--wait", "60")[1]
    assert steadyrun("resume", "my run", "--wait", "60")[0] == 0
    assert steadyrun("stop", "my run", "--reason", "enough")[0] == 0
    trainer.join(60)
    assert len(agent.rollbacks) == 1
    assert "stopped" in steadyrun("runs")[1]


def test_a_name_that_two_live_runs_share_is_refused(collector, steadyrun):
    for run_id in "ab":
        Sender(collector, run_id, run_name="twin").send(setup_record())
    code, said = steadyrun("stop", "twin")
    assert (code, "give an id" in said) == (2, True)
    assert collector.get("a", "commands") == collector.get("b", "commands") == []


def test_a_missing_collector_is_one_line(steadyrun):
    code, said = steadyrun("runs")
    assert (code, said.count("\n"), "no answer from the collector" in said) == (2, 1, True)


def test_serve_makes_a_private_token_and_takes_in_what_waited_for_it(steadyrun):
    port = os.environ["STEADYRUN_URL"].rpartition(":")[2]
    with Agent("early") as agent:
        agent.log({"x": 1}, step=1)
    command = [sys.executable, "-m", "monitor.cli", "serve", "--port", port]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            link = server.stdout.readline().split()[-1]
            wait_for(lambda: "finished" in steadyrun("runs")[1])
            assert httpx.get(link, trust_env=False).status_code == 303
        finally:
            server.terminate()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (home(), home() / "token")] == [0o700, 0o600]

"""Deleting, expiring, backing up and restoring."""

import os
import sqlite3
import threading
import time
from contextlib import closing

import pytest
from sqlalchemy import func, select, update

from monitor.api.server import Server
from monitor.cli import serve
from monitor.store.backup import back_up, restore
from monitor.store.database import Database
from monitor.store.removal import expire_runs
from monitor.store.tables import Base, Run
from tests.alerts.support import break_run, healthy_run, steps
from tests.deploy.postgres import new_database
from tests.deploy.support import steadyrun
from tests.support import Live, Sender, wait_for
from trainer_agent.errors import SteadyrunError

FINISHED = {"type": "state", "state": "finished"}


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.services)])
def empty_url(request, tmp_path):
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path / 'empty.db'}"
    else:
        with new_database(os.environ["STEADYRUN_TEST_POSTGRES"]) as url:
            yield url


def last_heard(live, seconds_ago, *run_ids):
    with live.core.database.write() as db:
        db.execute(update(Run).where(Run.id.in_(run_ids)).values(seen_at=time.time() - seconds_ago))


def test_deleting_leaves_no_row_and_every_folder(collector, tmp_path):
    (weights := tmp_path / "weights.pt").write_text("weights")
    sender = healthy_run(collector)
    sender.send(sender.checkpoint(60) | {"path": str(tmp_path)}, *steps(61, 700))
    break_run(sender, 701)
    refused = steadyrun("delete", "run")
    assert (refused.returncode, refused.stderr) == (2, "steadyrun: The run is running. Stop it first.\n")
    sender.send(FINISHED)
    viewer = {"Authorization": f"Bearer {collector.core.tokens.create('viewer', 'viewer')}"}
    assert collector.http.delete("/api/v1/runs/run", headers=viewer).status_code == 403
    assert steadyrun("delete", "run").returncode == 0
    with collector.core.database.read() as db:
        left = [
            table.name for table in Base.metadata.sorted_tables if db.scalar(select(func.count()).select_from(table))
        ]
    assert left == ["tokens"]
    assert weights.read_text() == "weights"
    assert collector.http.delete("/api/v1/runs/run").status_code == 404


def test_a_lost_run_is_deleted_only_as_lost_and_a_live_one_never(collector):
    healthy_run(collector)
    assert collector.http.delete("/api/v1/runs/run?lost=true").status_code == 409
    last_heard(collector, 600, "run")
    assert collector.http.delete("/api/v1/runs/run").status_code == 409
    assert collector.http.delete("/api/v1/runs/run?lost=true").status_code == 200


def test_expiry_spares_the_live_the_recent_and_the_pinned(collector):
    senders = {run_id: healthy_run(collector, run_id) for run_id in ("old", "killed", "pinned", "recent", "live")}
    collector.http.put(f"/api/v1/runs/pinned/checkpoints/{senders['pinned'].attempt_id}-20/pin").raise_for_status()
    for run_id in ("old", "pinned", "recent"):
        senders[run_id].send(FINISHED)
    last_heard(collector, 31 * 86400, "old", "killed", "pinned", "live")
    last_heard(collector, 29 * 86400, "recent")
    senders["live"].send()
    assert sorted(expire_runs(collector.core.database, 30)) == ["killed", "old"]
    assert sorted(run.id for run in collector.core.queries.runs().runs) == ["live", "pinned", "recent"]


def test_serve_expires_runs_when_asked(collector, monkeypatch):
    def run(server):
        with closing(server.collector), server._socket:
            wait_for(lambda: not collector.core.queries.runs().total)

    healthy_run(collector).send(FINISHED)
    last_heard(collector, 2 * 86400, "run")
    monkeypatch.setattr(serve, "EXPIRY_SECONDS", 0.01)
    monkeypatch.setattr(serve, "_tune_process", lambda: None)
    monkeypatch.setattr(Server, "run", run)
    assert steadyrun("serve", "--port", 0, "--keep-days", 1, "--database-url", collector.database_url).returncode == 0
    assert collector.http.get("/api/v1/runs/run").status_code == 404


def test_a_restored_collector_answers_as_the_first_did_and_repeats_no_command(collector, empty_url, tmp_path):
    sender = healthy_run(collector)
    sender.send(*steps(61, 700))
    assert break_run(sender, 701).orders
    token, file = collector.core.tokens.create("ada", "viewer"), tmp_path / "a backup?.db"
    assert steadyrun("backup", file, "--database-url", collector.database_url).stdout.startswith("Saved 1 runs")
    assert file.stat().st_mode & 0o777 == 0o600
    saved = file.read_bytes()
    with Live(empty_url) as restored:
        assert steadyrun("restore", file, STEADYRUN_DATABASE_URL=empty_url).stdout.startswith("Restored 1 runs")
        for part in ("incidents", "checkpoints"):
            assert restored.get("run", part) == collector.get("run", part)
        assert restored.series("run", "grad_norm") == collector.series("run", "grad_norm")
        assert restored.core.tokens.identify(token).name == "ada"
        sender.client = Sender(restored).client
        sender.sent += 5
        assert sender.send(*steps(716, 717)).orders == []
        assert "gap" in [event["kind"] for event in restored.get("run", "events")]
        assert break_run(healthy_run(restored, "new")).orders
        with pytest.raises(SteadyrunError, match="already has runs"):
            restore(restored.core.database, file)
    assert file.read_bytes() == saved


def test_backups_under_load_are_each_of_one_moment(collector, tmp_path):
    sender, stop = Sender(collector), threading.Event()

    def train():
        while not stop.is_set():
            sender.send(*steps(sender.sent + 1, sender.sent + 200))

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        for number in range(4):
            # Two batches, since one may have been stored before the last backup and answered after it.
            further = sender.sent + 400
            wait_for(lambda further=further: sender.sent >= further)
            back_up(collector.core.database, tmp_path / f"{number}.db")
    finally:
        stop.set()
        trainer.join()
    lengths = set()
    for number in range(4):
        with Live(f"sqlite:///{tmp_path}/{number}.db") as copy:
            lengths.add(last := copy.get("run")["step"])
            assert copy.series("run", "grad_norm")["steps"] == list(range(1, last + 1))
    assert len(lengths) == 4


def test_bad_files_change_nothing(collector, tmp_path):
    (text := tmp_path / "notes.txt").write_text("notes")
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE things (name)")
    with pytest.raises(SteadyrunError, match="replaces nothing"):
        back_up(collector.core.database, text)
    for file, why in {text: "not a Steadyrun backup", tmp_path / "other.db": "holds no Steadyrun data"}.items():
        with pytest.raises(SteadyrunError, match=why):
            restore(collector.core.database, file)
    with pytest.raises(SteadyrunError, match="No such file"):
        Database(f"sqlite:///{tmp_path}/mistyped.db", create=False)
    assert text.read_text() == "notes"


def test_a_backup_that_was_cut_short_restores_nothing(collector, tmp_path):
    healthy_run(collector).send(*steps(61, 3000))
    back_up(collector.core.database, file := tmp_path / "backup.db")
    file.write_bytes(file.read_bytes()[:-40_000])
    url = f"sqlite:///{tmp_path}/new.db"
    result = steadyrun("restore", file, "--database-url", url)
    assert result.returncode == 2 and "malformed" in result.stderr and "Traceback" not in result.stderr
    with Live(url) as live:
        assert live.core.queries.runs().total == 0

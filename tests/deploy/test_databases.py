"""Opening a database, and sharing one."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import make_url, text

from monitor.store.database import Database
from monitor.store.tables import Base
from tests.alerts.support import healthy_run, steps
from tests.deploy.support import STEADYRUN, steadyrun
from tests.support import Live, Sender
from trainer_agent.errors import SteadyrunError


def at_once(*calls):
    barrier = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: (barrier.wait(), call())[1], calls))


def through_both(sender, collectors, records):
    """One batch to each collector at the same moment, as when a proxy retries a slow request."""
    batch = {"origin": sender.origin, "first": sender.sent, "records": records}
    sender.sent += len(records)
    return at_once(*(lambda live=live: Sender(live).client.send(batch) for live in collectors))


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("postgresql://ada:s3cret@{closed}/runs", "Connection refused"),
        ("postgres://ada@{closed}/runs?password=s3cret", "Connection refused"),
        ("postgresql://ada:a@s3cret@{closed}/runs", "%40"),
        ("postgresql://ada:s3cret/runs", "should look like"),
        ("postgresql:/ada:s3cret@{closed}/runs", "should look like"),
        ("mysql://ada:s3cret@{closed}/runs", "should look like"),
        ("sqlite://", "should look like"),
        ("sqlite:///{folder}/missing/runs.db", "No such file"),
        ("sqlite:///{folder}/notes.txt", "not a database"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(url, why, tmp_path):
    (tmp_path / "notes.txt").write_text("notes" * 100)
    with socket.socket() as closed, pytest.raises(SteadyrunError, match=why) as raised:
        closed.bind(("127.0.0.1", 0))
        Database(url.format(closed=f"127.0.0.1:{closed.getsockname()[1]}", folder=tmp_path))
    assert "s3cret" not in str(raised.value)


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(SteadyrunError, match=r"\[postgres\] extra"):
        Database(os.environ["STEADYRUN_URL"].replace("http", "postgresql"))


@pytest.mark.services
def test_a_wrong_password_is_one_line():
    url = make_url(os.environ["STEADYRUN_TEST_POSTGRES"]).set(password="s3cret").render_as_string(False)
    result = steadyrun("serve", "--port", 0, "--database-url", url)
    assert result.returncode == 2 and result.stderr.count("\n") == 1
    assert "password authentication failed" in result.stderr and "s3cret" not in result.stderr


def test_the_migrations_give_the_schema_and_a_newer_one_is_refused(database_url):
    with closing(Database(database_url)) as database, database.write() as db:
        assert compare_metadata(MigrationContext.configure(db.connection()), Base.metadata) == []
        db.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(SteadyrunError, match="newer Steadyrun"):
        Database(database_url)


@pytest.mark.services
def test_commands_that_start_together_on_a_new_database_all_succeed(database_url):
    command = [*STEADYRUN, "token", "list", "--database-url", database_url]
    assert [process.wait(120) for process in [subprocess.Popen(command) for _ in range(3)]] == [0] * 3


def test_two_first_batches_make_one_run(collector):
    with Live(collector.database_url) as second:
        for number in range(10):
            through_both(Sender(collector, f"run{number}"), (collector, second), steps(1, 3))
            assert second.series(f"run{number}", "grad_norm")["steps"] == [1, 2, 3]


def test_two_collectors_issue_exactly_one_rollback(collector):
    with Live(collector.database_url) as second:
        for run_id in "abc":
            sender, orders = healthy_run(collector, run_id), set()
            for record in steps(61, 70, grad_norm=float("nan")):
                replies = through_both(sender, (collector, second), [record])
                orders |= {order.id for reply in replies for order in reply.orders}
            (command,) = second.get(run_id, "commands")
            assert (command["action"], {command["id"]}) == ("rollback", orders)
            assert len(second.get(run_id, "incidents")) == 1
            assert second.series(run_id, "grad_norm")["steps"] == list(range(1, 71))

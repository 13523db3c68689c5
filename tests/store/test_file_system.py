import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from sqlalchemy import text

from monitor.store.backup import back_up
from monitor.store.database import Database
from monitor.tokens import Tokens
from tests.support import Live, Sender, setup_record, step_record
from trainer_agent.errors import SteadyrunError


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Return a function that adds a directory to the mount table, in which the root is a local disk."""
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4", opts="rw")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)

    def add_mount(name, file_system_type, options="rw"):
        (directory := tmp_path / name).mkdir(exist_ok=True)
        mounts.append(SimpleNamespace(mountpoint=str(directory), fstype=file_system_type, opts=options))
        return directory

    return add_mount


def get_journal_mode(path):
    with closing(Database(f"sqlite:///{path}")) as database, database.read() as session:
        return session.scalar(text("PRAGMA journal_mode"))


@pytest.mark.parametrize(
    ("file_system_type", "options", "expected_mode"),
    [
        ("xfs", "rw", "wal"),
        ("nfs4", "rw,local_lock=none", "delete"),
        ("lustre", "rw,flock", "delete"),
        ("a-future-type", "rw", "delete"),
    ],
)
def test_wal_is_used_only_on_a_local_file_system(mount, file_system_type, options, expected_mode):
    mount("home", "autofs")
    assert get_journal_mode(mount("home", file_system_type, options) / "steadyrun.db") == expected_mode


def test_the_mount_is_found_through_symbolic_links_and_by_whole_names(mount, tmp_path):
    (tmp_path / "link").symlink_to(mount("home", "nfs"))
    (tmp_path / "home2").mkdir()
    assert get_journal_mode(tmp_path / "link/steadyrun.db") == "delete"
    assert get_journal_mode(tmp_path / "home2/steadyrun.db") == "wal"


@pytest.mark.parametrize(("file_system_type", "option"), [("nfs", "local_lock=all"), ("lustre", "localflock")])
def test_locks_that_other_hosts_cannot_see_are_refused_except_for_a_backup(mount, tmp_path, file_system_type, option):
    directory = mount("home", file_system_type, f"rw,{option}")
    with pytest.raises(SteadyrunError, match=f"mounted with {option}.*STEADYRUN_DATABASE_URL"):
        Database(f"sqlite:///{directory}/steadyrun.db")
    assert list(directory.iterdir()) == []
    with closing(Database(f"sqlite:///{tmp_path}/local.db")) as database:
        assert back_up(database, directory / "backup.db") == 0


def test_a_wal_database_is_converted_with_the_transactions_in_its_log(mount, tmp_path):
    directory = mount("home", "nfs4")
    with closing(Database(f"sqlite:///{tmp_path}/local.db")) as database:
        Tokens(database).create("ada", "operator")
        # As a killed collector leaves them.
        for suffix in ("", "-wal"):
            (directory / f"steadyrun.db{suffix}").write_bytes((tmp_path / f"local.db{suffix}").read_bytes())
    assert get_journal_mode(directory / "steadyrun.db") == "delete"
    assert [path.name for path in directory.iterdir()] == ["steadyrun.db"]
    with closing(sqlite3.connect(directory / "steadyrun.db")) as connection:
        assert connection.execute("SELECT name FROM tokens").fetchall() == [("ada",)]


def test_reads_and_backups_run_beside_ingest_with_a_rollback_journal(mount, tmp_path):
    url, step_count = f"sqlite:///{mount('home', 'nfs4')}/steadyrun.db", 40
    with Live(url) as collector, closing(Database(url)) as second_database, ThreadPoolExecutor(1) as pool:
        sender = Sender(collector)
        sender.send(setup_record(), step_record(1, {"loss": 1.0}))
        ingest = pool.submit(lambda: [sender.send(step_record(n, {"loss": 1.0})) for n in range(2, step_count + 1)])
        assert back_up(second_database, tmp_path / "backup.db") == 1
        while not ingest.done():
            collector.http.get("/metrics").raise_for_status()
            assert collector.series("run", "loss")["steps"][0] == 1
        ingest.result()
        assert collector.series("run", "loss")["steps"] == list(range(1, step_count + 1))

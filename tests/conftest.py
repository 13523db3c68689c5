import atexit
import gc
import os
import shutil
import socket
from pathlib import Path

import pytest
from hypothesis import settings

from monitor.store.database import Database
from tests.support import TOKEN, Live

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# By default Ray's workers run at the lowest priority, and the other test process would starve them.
os.environ.setdefault("RAY_worker_niceness", "0")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exempt the imported libraries from garbage collection. Accelerate runs a full one in every `train()`."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        # Otherwise triton reports the frozen objects as leaks.
        atexit.register(gc.unfreeze)


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    """No test reaches the user's own data or collector: the default URL is a port that we hold and that refuses."""
    with socket.socket() as closed:
        # So that a test may start its own collector there.
        closed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("STEADYRUN_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("STEADYRUN_HOME", str(tmp_path / "steadyrun-home"))
        for name in ("STEADYRUN_TOKEN", "STEADYRUN_DATABASE_URL", "STEADYRUN_PUBLIC_URL"):
            monkeypatch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def migrated_database(tmp_path_factory):
    """An empty SQLite database. Copying it is quicker than running the migrations for each test."""
    path = tmp_path_factory.mktemp("database") / "empty.db"
    Database(f"sqlite:///{path}").close()
    return path


@pytest.fixture
def database_url(tmp_path):
    """A new database: on the PostgreSQL that STEADYRUN_TEST_POSTGRES names, or else SQLite."""
    if server := os.environ.get("STEADYRUN_TEST_POSTGRES"):
        from tests.deploy.postgres import new_database

        with new_database(server) as url:
            yield url
    else:
        yield f"sqlite:///{tmp_path / 'collector.db'}"


@pytest.fixture
def collector(private_home, database_url, migrated_database, monkeypatch):
    """A real collector on a free port, which agents and the CLI find through the environment."""
    if database_url.startswith("sqlite:"):
        shutil.copy(migrated_database, database_url.removeprefix("sqlite:///"))
    with Live(database_url) as live:
        monkeypatch.setenv("STEADYRUN_URL", live.url)
        monkeypatch.setenv("STEADYRUN_TOKEN", TOKEN)
        yield live

import os
import subprocess
from collections import Counter

import pytest

pytest.register_assert_rewrite("tests.chaos.promises", "tests.chaos.world", "tests.chaos.forks")

SEED = os.environ.get("CHAOS_SEED", "0")
KILLS = pytest.StashKey[Counter]()


@pytest.fixture(scope="session")
def forks():
    from tests.chaos.forks import ForkServer

    server = ForkServer()
    yield server
    server.close()


@pytest.fixture
def world(forks, private_home, tmp_path, request):
    from tests.chaos.world import World

    world = World(forks, tmp_path, f"{SEED} {request.node.name}")
    yield world
    world.close()


@pytest.fixture
def postgres(world, pytestconfig):
    """Gives the world a PostgreSQL of its own, and the test its `pg_ctl`."""
    import psycopg

    command = [
        pytestconfig.rootpath / "scripts/with-postgres",
        "sh",
        "-c",
        "echo $STEADYRUN_TEST_POSTGRES; read end; true",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        world.database_url = server.stdout.readline().strip()
        assert world.database_url, "PostgreSQL did not start; scripts/install-services installs it"
        with psycopg.connect(world.database_url) as connection:
            (data,) = connection.execute("SHOW data_directory").fetchone()
        with open(f"{data}/postmaster.opts") as options:
            program = options.read().split()[0].removesuffix("postgres") + "pg_ctl"
        owner = {} if os.geteuid() else {"user": "postgres", "group": "postgres"}

        def pg_ctl(*words):
            words = [program, "-D", "data", "-l", "log", *words]
            subprocess.run(words, cwd=os.path.dirname(data), check=True, stdout=subprocess.DEVNULL, **owner)

        yield pg_ctl
        world.collector.kill()


@pytest.fixture
def kills(request):
    """Where this test's kills landed, by victim and moment."""
    landed = Counter()
    yield landed
    request.config.stash.setdefault(KILLS, Counter()).update(landed)


def pytest_terminal_summary(terminalreporter, config):
    if landed := config.stash.get(KILLS, None):
        terminalreporter.section(f"{landed.total()} kills, with CHAOS_SEED={SEED}")
        for (victim, moment), count in sorted(landed.items()):
            terminalreporter.line(f"{count:4}  {victim}, {moment}")

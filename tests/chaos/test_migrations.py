"""SIGKILL of the collector between two statements of a migration."""

import signal

import msgpack
import pytest

from tests.deploy.postgres import new_database
from tests.store.test_migrations import first_schema


def kill_in_migration(world, kills, count, statements, what):
    # The last statement is the one that writes the new version.
    for statement in [statements, *world.random.choices(range(1, statements + 1), k=count - 1)]:
        collector = world.launch_collector(die_at_statement=statement)
        collector.allowed = {-signal.SIGKILL}
        assert collector.wait() == -signal.SIGKILL, collector.said
        kills["the collector", f"during a migration of {what}"] += 1
    world.start_collector()
    assert len(world.collector.events("migrating")) == statements


def count_statements(world, database_url):
    real, world.database_url = world.database_url, database_url
    world.start_collector()
    world.collector.kill()
    world.database_url = real
    return len(world.collector.events("migrating"))


@pytest.mark.chaos
@pytest.mark.parametrize("kind", ["SQLite", "PostgreSQL"])
def test_the_collector_is_killed_while_it_makes_its_tables(world, kills, kind, request):
    if kind == "PostgreSQL":
        request.getfixturevalue("postgres")
        with new_database(world.database_url) as rehearsal:
            statements = count_statements(world, rehearsal)
    else:
        statements = count_statements(world, f"sqlite:///{world.folder}/rehearsal.db")
    trainer = world.start_trainer()
    kill_in_migration(world, kills, 12, statements, f"a new {kind} database")
    world.earn_checkpoint()
    world.finish(trainer)
    world.check()


@pytest.mark.chaos
def test_the_collector_is_killed_while_it_upgrades_an_old_database(world, kills):
    recent, rehearsal = {"loss": [[1, 0.5], [2, 0.25]]}, f"sqlite:///{world.folder}/rehearsal.db"
    for url in (rehearsal, world.database_url):
        first_schema(url, runs={"id": "old", "state": "finished", "recent": msgpack.packb(recent)})
    statements = count_statements(world, rehearsal)
    trainer = world.start_trainer()
    kill_in_migration(world, kills, 10, statements, "an old database")
    runs = world.http.get("/api/v1/runs").raise_for_status().json()["runs"]
    assert [each["recent"] for each in runs if each["id"] == "old"] == [recent]
    world.catch_up(trainer)
    world.finish(trainer)
    world.check()

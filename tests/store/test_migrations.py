import math

import msgpack
from alembic import command
from alembic.config import Config
from sqlalchemy import Boolean, LargeBinary, MetaData, Text, create_engine

from monitor.store.database import MIGRATIONS
from tests.support import Live, Sender, step_record


def first_schema(url, **rows):
    """A database at revision 0001, with a row in each named table. Other required columns get an empty value."""
    engine, config, schema = create_engine(url.replace("postgresql:", "postgresql+psycopg:")), Config(), MetaData()
    config.set_main_option("script_location", str(MIGRATIONS))
    empty = {Text: "", Boolean: False, LargeBinary: msgpack.packb({})}
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0001")
        schema.reflect(connection)
        for name, row in rows.items():
            required = [column for column in schema.tables[name].columns if not column.nullable]
            filled = {each.name: next((empty[x] for x in empty if isinstance(each.type, x)), 0) for each in required}
            connection.execute(schema.tables[name].insert().values(filled | row))
    engine.dispose()


def test_a_run_in_the_first_schema_opens_whole_and_goes_on(database_url):
    tail = msgpack.packb([[1, 0.0, {"loss": [0.5]}, {}, {}], [2, 0.0, {"loss": [math.nan]}, {}, {}]])
    run = {"id": "run", "name": "old", "state": "running", "attempt_id": "a", "step": 2, "on_critical": "alert"}
    counts = {"number": 1, "branch_step": -1, "step": 2, "received": 2, "samples": 2, "tail_bytes": len(tail)}
    first_schema(
        database_url,
        runs=run | {"recent": msgpack.packb({"loss": [[1, 0.5], [2, math.nan]]}), "remedies": msgpack.packb([])},
        attempts={"id": "a", "run_id": "run"} | counts,
        series={"run_id": "run", "kind": "values", "name": "loss"},
        tails={"attempt_id": "a", "first_step": 1, "last_step": 2, "data": tail},
        events={"run_id": "run", "kind": "attempt", "message": "Started."},
    )
    with Live(database_url) as collector:
        Sender(collector, attempt_id="a").send(step_record(3, {"loss": 0.25}), first=2)
        assert collector.get("run")["recent"] == {"loss": [[1, 0.5], [2, "NaN"], [3, 0.25]]}
        assert collector.series("run", "loss") == {"steps": [1, 2, 3], "values": [0.5, "NaN", 0.25]}
        assert collector.get("run", "events")[-1]["message"] == "Started."

import math
import random
import struct

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import given
from hypothesis import strategies as st

from monitor.store import codec
from monitor.store.database import Database
from monitor.store.tables import Base
from monitor.store.thinning import thin
from tests.support import Sender, step_record
from trainer_agent.protocol import HISTOGRAM_SIZE, MAX_SERIES, MAX_STEP

ENDED = {"type": "state", "state": "finished"}


@given(st.lists(st.tuples(st.integers(0, MAX_STEP), st.floats()), min_size=1))
def test_a_packed_column_keeps_every_bit(points):
    steps, values = np.array([step for step, _ in points]), np.array([value for _, value in points])
    positions, same_steps, same_values = codec.unpack_points(codec.pack_points(np.arange(len(points)), steps, values))
    assert (positions.tolist(), same_steps.tolist()) == (list(range(len(points))), steps.tolist())
    assert same_values.tobytes() == struct.pack(f"{len(points)}d", *values)


@given(st.lists(st.floats(), min_size=1, max_size=300), st.integers(1, 40))
def test_thinning_keeps_real_points_and_the_extremes(numbers, points):
    values = np.array(numbers)
    steps, kept = thin(np.arange(len(values)), values, points)
    assert len(kept) <= points
    assert kept.tobytes() == values[steps].tobytes()
    assert (np.diff(steps) > 0).all()
    assert np.isfinite(kept).all() == np.isfinite(values).all()
    if points >= 3 and len(finite := values[np.isfinite(values)]):
        assert {finite.min(), finite.max()} <= set(kept)


def test_the_migrations_build_the_schema(database_url):
    database = Database(database_url)
    with database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []
    database.close()


def test_series_read_the_same_from_blocks_and_tail_along_a_lineage(collector):
    rng = random.Random(0)

    def send(sender, steps):
        rows = [step_record(step, {"x": [rng.random() for _ in range(rng.randrange(3))]}) for step in steps]
        for at in range(0, len(rows), 170):
            sender.send(*rows[at : at + 170])
        return [(row["step"], value) for row in rows for value in row["values"]["x"]]

    first = Sender(collector)
    points = send(first, range(1, 1400))
    branch = send(Sender(collector, branch_step=900, parent_id=first.attempt_id), range(901, 1000))
    # This one goes back past its parent's own beginning.
    last = send(Sender(collector, branch_step=700), range(701, 1500))

    def read(**params):
        series = collector.series("run", "x", **params)
        return list(zip(series["steps"], series["values"], strict=True))

    assert read() == [each for each in points if each[0] <= 700] + last
    assert read(attempt=1) == points
    assert read(attempt=2, start=880, end=910) == [e for e in points if 880 <= e[0] <= 900] + [
        e for e in branch if e[0] <= 910
    ]
    assert collector.series("run", "unknown") == {"steps": [], "values": []}


def test_a_chart_keeps_every_spike_and_none_from_an_abandoned_attempt(collector):
    rng = random.Random(1)
    values = {step: rng.random() for step in range(1, 30_001)}
    spikes = {step: 1000.0 * (-1) ** index for index, step in enumerate(range(700, 28_000, 1400))}
    values |= spikes | {5: math.nan, 15_000: math.inf, 29_001: 1e9}
    first = Sender(collector)
    for at in range(1, 30_001, 1000):
        first.send(*(step_record(step, {"x": values[step]}) for step in range(at, at + 1000)))
    Sender(collector, branch_step=28_990).send(step_record(28_991, {"x": 0.5}))

    for points in (200, 5000):
        series = collector.series("run", "x", points=points)
        shown = dict(zip(series["steps"], series["values"], strict=True))
        assert points / 3 < len(shown) <= points
        assert shown.items() >= (spikes | {5: "NaN", 15_000: "Infinity", 28_991: 0.5}).items()
        assert max(shown) == 28_991


def test_histograms_add_up_over_neighbouring_steps(collector):
    def counts(step):
        return [step * 1000 if index == step % HISTOGRAM_SIZE else 0 for index in range(HISTOGRAM_SIZE)]

    sender = Sender(collector)
    for steps in (range(600), range(600, 610)):
        sender.send(*(step_record(step, {}, histograms={"h": counts(step)}) for step in steps))
    (exact,) = collector.get("run", "histograms", start=590)
    assert exact["counts"] == [counts(step) for step in range(590, 610)]
    (merged,) = collector.get("run", "histograms", points=7)
    assert (len(merged["steps"]), merged["steps"][-1]) == (7, 609)
    assert np.sum(merged["counts"], axis=0).tolist() == np.sum([counts(step) for step in range(610)], axis=0).tolist()


def test_series_past_the_limit_are_dropped_with_a_notice_and_the_rest_go_on(collector):
    sender = Sender(collector)
    sender.send(step_record(1, {f"s{number}": 1.0 for number in range(MAX_SERIES)}))
    sender.send(step_record(2, {"s0": 2.0, "extra": 1.0}))
    assert collector.series("run", "s0")["values"] == [1, 2]
    assert "'extra'" in collector.get("run", "events")[0]["message"]


def test_random_doubles_take_under_twelve_bytes_a_point(collector, tmp_path):
    if not collector.database_url.startswith("sqlite"):
        pytest.skip("measures an SQLite file")
    sender, values = Sender(collector), np.random.default_rng(0).normal(size=(8000, 50))
    names = [f"s{number}" for number in range(50)]
    for at in range(0, len(values), 100):
        sender.send(
            *(step_record(step, dict(zip(names, values[step].tolist(), strict=True))) for step in range(at, at + 100))
        )
    sender.send(ENDED)
    collector.stop()
    assert sum(path.stat().st_size for path in tmp_path.glob("collector.db*")) / values.size < 12

import math
import random
import struct

import pytest
from sqlalchemy import select

from monitor.store.tables import Attempt, Run
from tests.support import Sender, step_record
from trainer_agent import Agent
from trainer_agent.delivery.tables import fetch
from trainer_agent.errors import CollectorError

NAMES = ("grad_norm", "reward", "other")


def table_record(names, rows):
    numbers = b"".join(struct.pack(f"<{len(names)}d", *values) for _, values in rows)
    steps = [step for step, _ in rows]
    return {"type": "table", "names": names, "steps": steps, "times": [1e9 + x for x in steps], "numbers": numbers}


def stretches(rng):
    """A run that blows up, in stretches of any length, with names left out or doubled and some steps late."""
    step = 0
    while step < 1500:
        names, rows = rng.choice([NAMES, NAMES, NAMES[:2], (*NAMES, "grad_norm")]), []
        late = rng.choice([0, 0, 0, 0.05])
        for _ in range(rng.choice([1, 3, 40, 300])):
            step += 1
            levels = {"grad_norm": 100 if 700 < step < 760 else 1, "reward": 0.1 if 705 < step < 760 else 0.6}
            values = [levels.get(name, rng.choice([1, math.nan, math.inf])) * rng.uniform(0.9, 1.1) for name in names]
            rows.append((step // 2 if rng.random() < late else step, values))
        yield names, rows


def everything(collector, run_id):
    with collector.core.database.read() as db:
        tally = db.get(Run, run_id).tally
    incidents = collector.get(run_id, "incidents")
    return {
        "series": [collector.series(run_id, name) for name in NAMES],
        "incidents": [[each[field] for field in ("rule", "severity", "onset_step", "step")] for each in incidents],
        "recent": collector.get(run_id)["recent"],
        "tally": [tally["last"], tally["counts"]],
    }


@pytest.mark.parametrize("seed", range(3))
def test_a_table_is_judged_and_stored_just_as_its_rows_would_be(collector, seed):
    rng, tables, singles = random.Random(seed), Sender(collector, "tables"), Sender(collector, "singles")
    waiting = []
    for names, rows in stretches(rng):
        singles.send(*(step_record(step, fetch([(names, values)])) for step, values in rows))
        waiting.append(table_record(names, rows))
        if rng.random() < 0.5:
            tables.send(*waiting)
            waiting = []
    tables.send(*waiting)
    found = everything(collector, "tables")
    assert "critical" in [severity for _, severity, *_ in found["incidents"]]
    assert found == everything(collector, "singles")


@pytest.mark.parametrize("change", [{"numbers": b"\0" * 23}, {"times": []}, {"names": []}, {"numbers": "x" * 24}])
def test_a_table_that_does_not_add_up_is_refused(collector, change):
    with pytest.raises(CollectorError) as refused:
        Sender(collector).send(table_record(NAMES, [(1, [1, 2, 3])]) | change)
    assert refused.value.status == 422


def test_log_copies_what_it_is_given_and_a_value_may_change_its_type(collector, caplog):
    scalars = {"x": 0.5, "y": 0.5}
    with Agent("test") as agent:
        for step, value in enumerate([1.0, 2, 3, None, 10**400, "6", 7.0]):
            scalars["x"] = value
            agent.log(scalars, step=step)
    assert collector.series(agent.run_id, "x") == {"steps": [0, 1, 2, 6], "values": [1, 2, 3, 7]}
    assert collector.series(agent.run_id, "y")["steps"] == list(range(7))
    assert caplog.text.count("is not logged") == 3


def test_an_abandoned_attempts_tail_is_packed_and_reads_the_same(collector):
    # The first block's length follows from the attempt's id.
    first = Sender(collector, attempt_id="first")
    first.send(*(step_record(step, {"x": step}) for step in range(1, 6)))
    Sender(collector, branch_step=3, parent_id="first", attempt_id="second").send(step_record(4, {"x": 0}))

    def tails():
        with collector.core.database.read() as db:
            return set(db.scalars(select(Attempt.id).where(Attempt.tail_bytes > 0)))

    assert tails() == {"first", "second"}
    collector.core.intake.pack_leftovers()
    assert tails() == {"second"}
    assert collector.series("run", "x")["values"] == [1, 2, 3, 0]
    assert collector.series("run", "x", attempt=1)["values"] == [1, 2, 3, 4, 5]

"""Any batch is refused with its cause, or else stored so that every route and page can still read the run."""

import itertools
import json
import math
import random
import struct
import sys
from collections import Counter

import msgpack
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from monitor.api.ingest import decode
from monitor.errors import Invalid
from tests.dashboard.runs import Look
from tests.support import Sender, setup_record, step_record
from trainer_agent.protocol import HISTOGRAM_SIZE, INGEST_PATH, MAX_NAME_LENGTH, MAX_STEP, Histogram, Signal

EXTREMES = [0.0, -0.0, 1.0, -1.0, 5e-324, 1e-300, 1e200, sys.float_info.max, -sys.float_info.max, 2**64 - 1]
numbers = st.sampled_from([*EXTREMES, math.nan, math.inf, -math.inf]) | st.floats()
steps = st.integers(0, 60) | st.sampled_from([2**31, MAX_STEP - 1, MAX_STEP])
times = st.sampled_from([1e9, 0.0, 5e-324, 1e11])
texts = st.sampled_from(["", "x", 'a"b\\c', "%s{0}", "<b>", "\u2028\ufeff", "\U0010ffff" * MAX_NAME_LENGTH, "a\nb"])
odd_names = texts.filter(lambda text: text and "\n" not in text)
names = st.sampled_from([each.value for each in Signal]) | st.sampled_from(["grad_norm", "reward", "loss"]) | odd_names
checkpoint_ids = st.sampled_from(["c0", "c1", "c2"])


def nested(depth):
    return {"a": [nested(depth - 2)]} if depth > 0 else math.nan


anything = numbers | texts | st.sampled_from([None, "\0", -(2**63), [], nested(20), nested(252), nested(254)])
rules = st.fixed_dictionaries(
    {"series": names, "severity": st.just("critical"), "message": texts | st.just("\0")},
    optional={"cause": st.just("optimization")},
)
kinds = st.one_of(
    st.fixed_dictionaries({"above": numbers}),
    st.fixed_dictionaries({"kind": st.sampled_from(["spike", "drift"]), "factor": numbers}),
    st.fixed_dictionaries({"kind": st.just("drift"), "by": numbers, "for_steps": steps}),
)
overrides = st.one_of(
    st.just({}),
    st.builds(lambda name, rule, kind: {"rules": {name: rule | kind}}, odd_names | st.just("\0"), rules, kinds),
    st.dictionaries(st.sampled_from(["rules", "keys", "builtin", "stall", "runs", "\0"]), anything, max_size=1),
)


def record(kind, /, **fields):
    return st.fixed_dictionaries({"type": st.just(kind), **fields}).map(lambda one: [one])


@st.composite
def stretches(draw):
    """Enough steps at one level and then another for the rules to speak, and at times for a block to be packed."""
    first, count = draw(st.integers(0, 60) | st.just(MAX_STEP - 600)), draw(st.sampled_from([40, 40, 40, 530]))
    levels = draw(st.dictionaries(names, st.tuples(st.just(1.0) | numbers, numbers), min_size=1, max_size=6))
    return [
        step_record(first + n, {name: pair[n > 24] * (1 - n % 3 / 50) for name, pair in levels.items()}, time=1e9 + n)
        for n in range(count)
    ]


@st.composite
def tables(draw):
    """With no rows or many, in any order, and perhaps a name twice."""
    first, count = draw(st.integers(0, 60)), draw(st.sampled_from([40, 0, 1, 9, 530]))
    order = draw(st.sampled_from([lambda n: n, lambda n: n // 3, lambda n: n % 7, lambda n: count - n]))
    columns = draw(st.lists(st.tuples(names, st.just(1.0) | numbers, numbers), min_size=1, max_size=4))
    cells = [pair[n > 24] * (1 - n % 3 / 50) for n in range(count) for _, *pair in columns]
    rows = {"steps": [first + order(n) for n in range(count)], "times": [1e9 + n for n in range(count)]}
    packed = struct.pack(f"<{len(cells)}d", *cells)
    return [{"type": "table", "names": [name for name, *_ in columns], "numbers": packed} | rows]


def as_steps(table):
    cells = struct.iter_unpack(f"<{len(table['names'])}d", table["numbers"])
    for step, time, row in zip(table["steps"], table["times"], cells, strict=True):
        pairs = list(zip(table["names"], row, strict=True))
        yield step_record(step, {name: [x for each, x in pairs if each == name] for name, _ in pairs}, time=time)


def records(attempts):
    local = st.fixed_dictionaries(
        {"action": st.sampled_from(["resume", "stop"]), "actor": odd_names, "reason": texts, "step": steps}
    )
    counts = st.sampled_from([0, 1, MAX_STEP]).map(lambda count: [count] * HISTOGRAM_SIZE)
    return st.one_of(
        stretches(),
        tables(),
        record(
            "step",
            step=steps,
            time=times,
            values=st.dictionaries(names, st.lists(numbers, max_size=3), max_size=4),
            histograms=st.dictionaries(st.sampled_from([each.value for each in Histogram]) | names, counts, max_size=2),
            details=st.dictionaries(st.just("worst_sequences"), anything, max_size=1),
        ),
        st.builds(
            lambda **fields: [setup_record(**fields)],
            config=st.dictionaries(texts, anything, max_size=2),
            rule_overrides=overrides,
            total_steps=steps,
        ),
        record(
            "checkpoint",
            id=checkpoint_ids,
            attempt_id=attempts,
            step=steps,
            time=times,
            path=texts,
            size=steps,
            finite=st.booleans(),
            kind=st.sampled_from(["start", "periodic", "postmortem"]),
        ),
        record("checkpoint_gone", id=checkpoint_ids, reason=st.sampled_from(["deleted", "damaged"])),
        record(
            "command",
            id=checkpoint_ids,
            outcome=st.sampled_from(["applied", "failed"]),
            detail=texts,
            local=st.none() | local,
        ),
        record("state", state=st.sampled_from(["running", "paused", "finished", "failed"]), detail=texts),
        record("notice", kind=st.sampled_from(["gap", "checkpoint", "agent"]), step=steps, message=texts),
    )


def batches(run_id):
    """Attempts may name themselves or each other as parents, and branch anywhere."""
    attempts = st.sampled_from([f"{run_id}-{letter}" for letter in "aabc"])
    origin = st.fixed_dictionaries(
        {
            "run_id": st.just(run_id),
            "run_name": odd_names,
            "attempt_id": attempts,
            "started_at": times,
            "branch_step": st.sampled_from([-1, None]) | steps,
        },
        optional={
            "parent_id": attempts,
            "checkpoint_id": checkpoint_ids,
            "command_id": checkpoint_ids,
            "follows": attempts,
        },
    )
    heartbeat = st.fixed_dictionaries({"idle_seconds": times, "phase": odd_names, "stack": texts})
    return st.fixed_dictionaries(
        {
            "origin": origin,
            "records": st.lists(records(attempts), max_size=5).map(lambda lists: list(itertools.chain(*lists))),
        },
        optional={
            "first": steps,
            "live": st.booleans(),
            "caught_up": st.booleans(),
            "delayed": st.booleans(),
            "heartbeat": heartbeat,
        },
    )


def read_back(collector, run_id):
    def get(path, **params):
        return json.loads(collector.http.get(path, params=params).raise_for_status().text, parse_constant=pytest.fail)

    run = get(f"/api/v1/runs/{run_id}")
    for part in ("incidents", "checkpoints", "commands", "events", "histograms", "details"):
        get(f"/api/v1/runs/{run_id}/{part}")
    for name, points in zip(run["series"], ({}, {"points": 1}, {"points": 7, "attempt": 1}), strict=False):
        series = get(f"/api/v1/runs/{run_id}/series", name=name, **points)
        assert series["steps"] == sorted(series["steps"]) and len(series["values"]) == len(series["steps"])
    get("/api/v1/runs", search=run_id)
    incidents = [f"/incidents/{each['id']}" for each in collector.get(run_id, "incidents")[:1]]
    for page in ("", "?tab=checkpoints", "?tab=config", *incidents):
        Look(collector, f"runs/{run_id}{page}")
    for page in (f"?q={run_id}", f"compare?runs={run_id},{run_id}@1"):
        Look(collector, page)
    for table in ("series", "audit"):
        collector.http.get(f"/ui/runs/{run_id}/{table}.csv").raise_for_status()
    assert collector.post(run_id, "rollback").status_code in (200, 409)
    collector.http.get("/metrics").raise_for_status()


@pytest.mark.parametrize("examples", [15, pytest.param(60, marks=pytest.mark.chaos)])
def test_a_batch_with_extreme_contents_is_stored_and_read_back(collector, examples):
    run_numbers, outcomes = itertools.count(), Counter()

    @settings(max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.data())
    def check(data):
        run_id, sent = f"run{next(run_numbers)}", Counter()
        for batch in data.draw(st.lists(batches(run_id), min_size=1, max_size=4)):
            attempt = batch["origin"]["attempt_id"]
            answer = collector.http.post(INGEST_PATH, content=msgpack.packb({"first": sent[attempt]} | batch))
            assert answer.status_code in (200, 422)
            outcomes[answer.status_code] += 1
            if answer.is_success:
                sent[attempt] += len(batch["records"])
        if sent:
            read_back(collector, run_id)

    check()
    assert outcomes[200] > 5 * outcomes[422]


@pytest.mark.parametrize("examples", [15, pytest.param(60, marks=pytest.mark.chaos)])
def test_a_table_is_stored_and_judged_as_its_steps_are(collector, examples):
    run_numbers = itertools.count()

    def outcome(batches):
        sender = Sender(collector, f"run{next(run_numbers)}")
        for batch in batches:
            sender.send(*batch)
        run = collector.get(sender.run_id)
        incidents = [each | {"id": 0, "opened_at": 0} for each in collector.get(sender.run_id, "incidents")]
        return (
            run["step"],
            run["recent"],
            incidents,
            {each: collector.series(run["id"], each) for each in run["series"]},
        )

    @settings(max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.lists(tables(), min_size=1, max_size=3))
    def check(batches):
        assert outcome(batches) == outcome([as_steps(table) for [table] in batches])

    check()


def test_a_signal_that_was_never_finite_does_not_hide_a_collapse(collector):
    rewards = {step: (0.7 + step % 3 / 100) * (0.02 if step > 50 else 1) for step in range(1, 100)}
    Sender(collector).send(*(step_record(n, {"reward": rewards[n], "policy/kl": math.nan}) for n in rewards))
    assert "reward_drop" in [item["rule"] for each in collector.get("run", "incidents") for item in each["evidence"]]


def test_an_override_that_no_database_could_quote_is_reported_all_the_same(collector):
    assert "unknown field" in Sender(collector).send(setup_record(rule_overrides={"a\0": 1})).alerts["rules"]


def test_a_mangled_batch_is_refused_or_stored_but_never_an_error(collector):
    sender, rng, outcomes = Sender(collector), random.Random(0), set()
    records = [setup_record(config={"a": [1]}), step_record(1, {"loss": [1.0]}), sender.checkpoint(1)]
    body = msgpack.packb({"origin": sender.origin, "first": 0, "records": records})
    for number in range(3000):
        mangled = bytearray(body)
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(mangled))
            mangled[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        try:
            batch = decode(bytes(mangled))
        except Invalid:
            outcomes.add("refused")
            continue
        batch.origin.run_id = batch.origin.attempt_id = f"r{number}"
        collector.core.intake.ingest(batch)
        collector.core.queries.run(f"r{number}").model_dump_json()
        outcomes.add("stored")
    assert outcomes == {"refused", "stored"}

"""The limits that docs/api.md states. Each is met in full, and what goes past it is refused with the cause."""

import gzip
import json
import tracemalloc

import msgpack
import pytest

from tests.support import Sender, setup_record, step_record
from trainer_agent.protocol import INGEST_PATH, MAX_BODY_BYTES, MAX_NAME_LENGTH, MAX_RECORD_VALUES, MAX_SERIES

GZIP = {"Content-Encoding": "gzip"}


@pytest.fixture
def sender(collector):
    return Sender(collector)


def packed(sender, *records):
    return msgpack.packb({"origin": sender.origin, "first": sender.sent, "records": records})


def refusal(collector, body, headers=None):
    answer = collector.http.post(INGEST_PATH, content=body, headers=headers)
    return f"{answer.status_code} {answer.json().get('detail')}"


def peak_memory(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_large_body_is_refused_whether_or_not_it_says_its_length(collector):
    assert refusal(collector, bytes(MAX_BODY_BYTES)).startswith("422")
    for body in (bytes(MAX_BODY_BYTES + 1), (bytes(1 << 20) for _ in range(17))):
        assert refusal(collector, body) == "413 A request's body may be at most 16 MiB."


def test_a_gzipped_body_is_read_on_any_route(collector, sender):
    body = gzip.compress(packed(sender, setup_record(), step_record(1, {"loss": 0.5})))
    collector.http.post(INGEST_PATH, content=iter([body[:20], body[20:]]), headers=GZIP).raise_for_status()
    assert collector.series("run", "loss")["values"] == [0.5]
    body, headers = gzip.compress(json.dumps({"reason": "why"}).encode()), GZIP | {"Content-Type": "application/json"}
    assert collector.http.post("/api/v1/runs/run/pause", content=body, headers=headers).json()["reason"] == "why"


def test_a_gzipped_body_is_never_inflated_past_the_limit(collector):
    assert refusal(collector, gzip.compress(bytes(MAX_BODY_BYTES)), GZIP).startswith("422")
    bomb = gzip.compress(bytes(6 * MAX_BODY_BYTES))
    said, peak = peak_memory(lambda: refusal(collector, bomb, GZIP))
    assert said == "413 A request's body may be at most 16 MiB once inflated."
    assert peak < 4 * MAX_BODY_BYTES


def test_a_body_that_is_not_what_its_encoding_says_is_refused(collector, sender):
    body = packed(sender, step_record(1, {"loss": 0.5}))
    assert refusal(collector, body, GZIP).startswith("400 The body is not valid gzip")
    for broken in (gzip.compress(body)[:-4], gzip.compress(body) * 2):
        assert refusal(collector, broken, GZIP) == "400 The body is not one whole gzip stream."
    assert (
        refusal(collector, body, {"Content-Encoding": "br"}) == "415 A request's body may be plain or gzip, not 'br'."
    )
    assert collector.http.get("/api/v1/runs").json()["runs"] == []


def test_a_long_name_is_refused_and_blocks_no_later_batch(collector, sender):
    name = "n" * MAX_NAME_LENGTH
    said = refusal(collector, packed(sender, step_record(1, {name + "n": 1.0})))
    assert said.startswith("422") and f"at most {MAX_NAME_LENGTH} characters" in said
    assert f"at most {MAX_NAME_LENGTH} characters" in refusal(collector, packed(sender, step_record(1, {name * 99: 1})))
    sender.sent += 1
    sender.send(step_record(2, {name: 2.0}))
    assert collector.series("run", name) == {"steps": [2], "values": [2]}
    assert "gap" in [each["kind"] for each in collector.get("run", "events")]


def test_series_past_the_limit_are_dropped_with_an_event_and_the_others_go_on(collector, sender):
    sender.send(step_record(1, {f"s{number}": 1.0 for number in range(MAX_SERIES)}))
    sender.send(step_record(2, {"s0": 2.0, "extra": 2.0}))
    assert len(collector.get("run")["series"]) == MAX_SERIES
    assert collector.series("run", "s0")["values"] == [1, 2]
    assert f"at most {MAX_SERIES} series. 'extra'" in collector.get("run", "events")[0]["message"]


def test_a_record_with_too_many_values_is_refused(collector, sender):
    half = [0] * (MAX_RECORD_VALUES // 2)
    for values in ({"a": half, "b": [*half, 0]}, {"a": [*half, *half, 0]}):
        said = refusal(collector, packed(sender, step_record(1, values)))
        assert said == "422 A record may hold at most 1,000,000 values."
    sender.send(step_record(1, {"a": half, "b": half}))
    assert collector.get("run")["series"] == ["a", "b"]


@pytest.mark.parametrize(
    "records", [[{}] * 50_000, [step_record(1, {"a": [None] * 50_000})]], ids=["records", "values"]
)
def test_many_faults_in_a_batch_cost_no_more_than_one(collector, sender, records):
    body = packed(sender, *records)
    said, peak = peak_memory(lambda: refusal(collector, body))
    assert said.startswith("422 records.0") and peak < 10 << 20


def test_the_smaller_limits_are_named_when_they_are_passed(collector, sender):
    sender.send(setup_record())
    keys = dict.fromkeys(map(str, range(100_001)))
    assert "at most 100,000 keys" in refusal(collector, packed(sender, setup_record(config=keys)))
    assert str(2**53) in refusal(collector, packed(sender, step_record(2**53 + 1, {}, time=0)))
    assert "{0,63}" in refusal(collector, packed(Sender(collector, "r" * 65)))
    assert "at most 500 characters" in collector.post("run", "pause", reason="r" * 501).json()["detail"]
    assert "1000" in collector.http.get("/api/v1/runs?limit=1001").json()["detail"]
    assert (
        "at most 1000" in collector.http.post("/api/v1/webhooks/pause", json={"alerts": [{}] * 1001}).json()["detail"]
    )


def test_a_batch_of_too_many_records_other_than_steps_is_refused(collector, sender):
    notices = [{"type": "notice", "kind": "agent", "step": 1, "message": "hello"}] * 1000
    assert refusal(collector, packed(sender, *notices, setup_record())).startswith("422 A batch may hold at most 1,000")
    assert refusal(collector, packed(sender, *notices, step_record(1, {"x": 1}))).startswith("200")

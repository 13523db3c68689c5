import math
import socket
import subprocess
import sys
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import TOKEN, step_record, wait_for
from trainer_agent import Agent
from trainer_agent.delivery import spool
from trainer_agent.delivery.batches import PackedBatch, read_frames
from trainer_agent.delivery.client import Client, pack
from trainer_agent.delivery.outbox import Outbox
from trainer_agent.delivery.upload import upload_left_behind
from trainer_agent.errors import CollectorError
from trainer_agent.home import home
from trainer_agent.protocol import Origin

ORIGIN = Origin(run_id="run", run_name="run", attempt_id="a", started_at=1e9, branch_step=-1)
WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, numpy=None, monitor=None, dashboard=None)
from trainer_agent import Agent

agent = Agent("bare", run_id="bare")
for step in agent.steps(3):
    agent.observe_gradients(2.0, max_norm=1.0)
    agent.log({"loss": 1 / step})
"""


def outbox(**options):
    box = Outbox(Client(), "run", **options)
    box.put(ORIGIN)
    return box


def spool_steps(box, steps):
    for step in steps:
        box.put(step_record(step, {"x": step}))
        box.settle()


def gaps(collector):
    return [each["message"] for each in collector.get("run", "events") if each["kind"] == "gap"]


def test_it_works_without_torch_or_numpy_and_flushes_at_exit(collector):
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], check=True)
    assert collector.series("bare", "loss") == {"steps": [1, 2, 3], "values": [1, 1 / 2, 1 / 3]}
    assert collector.series("bare", "grad_clip_frequency")["values"] == [1, 1, 1]
    assert collector.get("bare")["state"] == "finished"


def test_an_outage_costs_one_warning_and_no_data(collector, caplog):
    with Agent("test") as agent:
        for step in agent.steps(600):
            agent.log({"x": step})
            if step == 100:
                collector.stop()
            if step in (200, 300):
                assert not agent.flush()
            if step == 400:
                collector.start()
    assert collector.series(agent.run_id, "x") == {"steps": list(range(1, 601)), "values": list(range(1, 601))}
    assert caplog.text.count("no answer from the collector") == 1
    assert not list(home().glob("spool/*"))


def test_a_lost_acknowledgement_doubles_nothing(collector, monkeypatch):
    send, calls = Client.send, []

    def forgetful(client, batch):
        calls.append(send(client, batch))
        if len(calls) % 2:
            raise CollectorError("the answer was lost")
        return calls[-1]

    monkeypatch.setattr(Client, "send", forgetful)
    box = outbox()
    spool_steps(box, range(20))
    wait_for(box.flush)
    box.close()
    assert collector.series("run", "x")["steps"] == list(range(20))


def test_what_a_finished_trainer_left_is_uploaded_later_and_only_where_it_was_meant_to_go(collector):
    collector.stop()
    with Agent("test") as agent:
        agent.log({"x": math.inf}, step=1)
    collector.start()
    assert upload_left_behind(Client(collector.url.replace("127.0.0.1", "localhost"))) == []
    assert upload_left_behind(Client()) == [agent.run_id]
    assert collector.series(agent.run_id, "x") == {"steps": [1], "values": ["Infinity"]}
    assert collector.get(agent.run_id)["state"] == "finished"


def test_a_collector_that_never_answers_does_not_hold_the_trainer():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        agent = Agent("test", url=f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for step in range(1000):
            agent.log({"x": step}, step=step)
        assert not agent.flush(0.2)
    agent.close()
    assert list(home().glob("spool/*/*/*.batch"))


def test_overflow_is_recorded_as_a_gap(collector):
    collector.stop()
    box = outbox(limit=1000)
    spool_steps(box, range(30))
    collector.start()
    wait_for(box.flush)
    spool_steps(box, [30])
    box.close()
    *kept, last = collector.series("run", "x")["steps"]
    assert (kept, last) == (list(range(len(kept))), 30)
    assert gaps(collector) == [f"Steps {len(kept)} to 29 were dropped because the spool was full."]


def left_behind(collector, steps):
    collector.stop()
    box = outbox()
    spool_steps(box, steps)
    box.close()
    collector.start()
    return sorted(home().glob("spool/*/*/*.batch"))


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-3], lambda data: data[:-1] + b"?"])
def test_a_damaged_frame_loses_only_itself(collector, damage):
    frame = PackedBatch(ORIGIN.model_dump(), 2, [pack(step_record(2, {"x": 2}))]).frame()
    for path in left_behind(collector, range(5)):
        path.write_bytes(path.read_bytes().replace(frame, damage(frame)))
    upload_left_behind(Client())
    assert collector.series("run", "x")["steps"] == [0, 1, 3, 4]
    assert len(gaps(collector)) == 1


@given(st.data())
def test_whatever_happens_to_a_spool_file_no_record_changes(data):
    records = [pack(step_record(step, {"x": step})) for step in range(6)]
    frames = [PackedBatch(ORIGIN.model_dump(), first, records[first : first + 2]).frame() for first in (0, 2, 4)]
    original = b"".join(frames)
    start = data.draw(st.integers(0, len(original)))
    damaged = original[:start] + data.draw(st.binary(max_size=20)) + original[start + data.draw(st.integers(0, 200)) :]
    batches, whole = read_frames(damaged)
    assert all(batch.records == records[batch.first : batch.end] for batch in batches)
    assert sum(len(batch.records) for batch in batches) == 2 * sum(frame in damaged for frame in frames)
    assert whole == (damaged == b"".join(frame for frame in frames if frame in damaged) != b"")


def test_a_long_outage_makes_few_files_and_holds_few_of_them_in_memory(collector, monkeypatch):
    monkeypatch.setattr(spool, "SEGMENT_BYTES", 20_000)
    collector.stop()
    box = outbox()
    spool_steps(box, range(1000))
    assert 5 < len(list(home().glob("spool/*/*/*.batch"))) < 20
    assert sum(segment.batches is not None for segment in box._spool._segments) == 2
    collector.start()
    wait_for(box.flush)
    box.close()
    assert collector.series("run", "x")["steps"] == list(range(1000))


def test_a_spool_with_a_file_for_each_batch_is_still_read(collector):
    folder = home() / "spool" / "run" / "1-writer"
    folder.mkdir(parents=True)
    (folder / "url").write_text(collector.url)
    for step in range(3):
        body = pack({"origin": ORIGIN.model_dump(), "first": step, "records": [step_record(step, {"x": step})]})
        (folder / f"{step:012}.batch").write_bytes(zlib.crc32(body).to_bytes(4) + body)
    assert upload_left_behind(Client()) == ["run"]
    assert collector.series("run", "x")["steps"] == [0, 1, 2]


def test_a_refused_record_takes_no_other_with_it(collector, caplog):
    box = outbox()
    for step in (*range(20), -5, *range(20, 30)):
        box.put(step_record(step, {"x": step}))
    assert wait_for(box.flush)
    box.close()
    assert collector.series("run", "x")["steps"] == list(range(30))
    assert caplog.text.count("greater than or equal to 0") == len(gaps(collector)) == 1


def test_a_loop_that_only_logs_does_not_pile_up_records(collector, monkeypatch):
    monkeypatch.setattr("trainer_agent.delivery.outbox.QUEUE_LIMIT", 50)
    box, waiting = outbox(), []
    # On a busy machine, a second without progress does not mean that the disk hangs.
    monkeypatch.setattr(box, "settle", lambda *_: Outbox.settle(box, 60))
    for step in range(1000):
        box.put(step_record(step, {"x": step}))
        waiting.append(box._queue.qsize())
    box.close()
    assert max(waiting) <= 50


def test_a_collector_that_has_lost_its_database_learns_again_what_it_may_do(collector, tmp_path):
    with Agent("test", on_critical="pause") as agent:
        for step in agent.steps(4):
            assert wait_for(agent.flush)
            if step == 2:
                collector.stop()
                collector.database_url = f"sqlite:///{tmp_path / 'new.db'}"
                collector.start()
    assert collector.get(agent.run_id)["on_critical"] == "pause"


def test_an_unwritable_spool_still_delivers(collector, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STEADYRUN_HOME", str(tmp_path / "file" / "home"))
    with Agent("test") as agent:
        agent.log({"x": 1}, step=1)
    assert collector.series(agent.run_id, "x")["values"] == [1]
    assert "held in memory" in caplog.text


def test_a_wrong_token_keeps_the_data_and_the_token_file_is_found_when_it_appears(collector, monkeypatch, caplog):
    monkeypatch.delenv("STEADYRUN_TOKEN")
    with Agent("test") as agent:
        agent.log({"x": 1}, step=1)
        assert not agent.flush()
        (home() / "token").write_text(f"{TOKEN}\n")
        wait_for(agent.flush)
    assert "needs a token" in caplog.text
    assert collector.series(agent.run_id, "x")["values"] == [1]

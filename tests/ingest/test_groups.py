import asyncio
import math

import pytest

from monitor.errors import Invalid
from monitor.ingest import intake
from monitor.rules import Engine
from monitor.store.database import Database
from monitor.tokens import Tokens
from tests.support import Sender, setup_record, step_record
from trainer_agent.protocol import POLL_SECONDS, Batch

BROKEN = {"grad_norm": math.nan, "update_skipped": 0}


def started(collector, *run_ids):
    senders = [Sender(collector, run_id) for run_id in run_ids]
    for sender in senders:
        sender.send(setup_record(on_critical="pause"), step_record(1, {"grad_norm": 1}))
    return senders


def batch(sender, *records, **origin):
    return Batch(origin=sender.origin | origin, first=sender.sent, records=list(records))


def at_once(collector, *batches):
    async def send():
        return await asyncio.gather(*map(collector.core.grouping.ingest, batches), return_exceptions=True)

    return asyncio.run(send())


def steps(collector, run_id):
    return collector.series(run_id, "grad_norm")["steps"]


def test_each_batch_of_a_group_gets_its_own_answer(collector):
    calm, broken, saving = started(collector, "calm", "broken", "saving")
    checkpoint, step = saving.checkpoint(2), step_record(2, {"grad_norm": 1})
    batches = [batch(calm, step), batch(broken, step_record(2, BROKEN)), batch(saving, step, checkpoint)]
    replies = collector.core.intake.ingest_together(batches)
    assert [[order.action for order in reply.orders] for reply in replies] == [[], ["pause"], []]
    assert [list(reply.verdicts) for reply in replies] == [[], [], [checkpoint["id"]]]
    assert [steps(collector, each.run_id) for each in (calm, broken, saving)] == [[1, 2]] * 3


def test_a_new_run_and_a_resend_may_arrive_with_a_group(collector):
    (old,), step = started(collector, "old"), step_record(2, {"grad_norm": 1})
    replies = at_once(collector, batch(old, step), batch(Sender(collector, "new"), step), batch(old, step))
    assert [reply.fenced for reply in replies] == [False] * 3
    assert (steps(collector, "old"), steps(collector, "new")) == ([1, 2], [2])


def test_a_batch_that_fails_costs_the_others_in_its_group_nothing(collector):
    before, wrong, after = started(collector, "before", "wrong", "after")
    step = step_record(2, BROKEN)
    replies = at_once(
        collector, batch(before, step), batch(wrong, step, attempt_id=after.attempt_id), batch(after, step)
    )
    assert isinstance(replies[1], Invalid)
    assert [steps(collector, each) for each in ("before", "wrong", "after")] == [[1, 2], [1], [1, 2]]
    # Its rules had already seen the step when the group was undone.
    assert [order.action for order in replies[0].orders] == ["pause"]
    assert len(collector.get("before", "incidents")) == 1


def test_a_fault_in_a_rule_loses_no_step_and_is_told_to_the_trainer(collector, monkeypatch):
    (sender,) = started(collector, "run")
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "feed", lambda *_: 1 / 0)
        assert "the rules failed" in sender.send(step_record(2, {"grad_norm": 1})).alerts["rules"]
    assert [order.action for order in sender.send(step_record(3, BROKEN)).orders] == ["pause"]
    assert steps(collector, "run") == [1, 2, 3]


def test_a_large_fleet_polls_less_often_but_a_paused_run_does_not(collector, monkeypatch):
    running, paused, _ = started(collector, "a", "b", "c")
    assert running.send().poll_seconds == POLL_SECONDS
    monkeypatch.setattr(intake, "POLLS_PER_SECOND", 1)
    paused.send({"type": "state", "state": "paused"})
    collector.core.intake.pace_polls()
    assert (running.send().poll_seconds, paused.send().poll_seconds) == (2, POLL_SECONDS)


@pytest.mark.parametrize(
    "end", [lambda tokens: tokens.revoke("gpu"), lambda t: t.create("gpu", "trainer", replace=True)]
)
def test_a_trainers_token_that_another_process_ends_is_refused_at_the_next_request(collector, end):
    database = Database(collector.database_url)
    headers = {"Authorization": f"Bearer {Tokens(database).create('gpu', 'trainer')}"}
    assert collector.http.get("/api/v1/ingest/run", headers=headers).status_code == 200
    end(Tokens(database))
    assert collector.http.get("/api/v1/ingest/run", headers=headers).status_code == 401
    database.close()

import logging
import re
import time
from email import message_from_bytes, policy

import pytest
from aiosmtpd.controller import Controller
from sqlalchemy import func, select, update

from monitor.alerts import notifier
from monitor.alerts.notifier import Notifier
from monitor.alerts.targets import parse_targets
from monitor.store.tables import Notification
from tests.alerts.support import Inbox, break_run, healthy_run, scrape, steps
from tests.deploy.support import free_port, steadyrun
from tests.support import TOKEN, Live, Sender, wait_for
from trainer_agent.errors import SteadyrunError

PUBLIC = "https://train.example/steadyrun"


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    for name in ("SETTLE", "QUIET", "HOLD", "FIRST_RETRY"):
        monkeypatch.setattr(notifier, f"{name}_SECONDS", 0)
    monkeypatch.setattr(notifier, "POLL_SECONDS", 0.02)


@pytest.fixture
def inbox():
    with Inbox() as opened:
        yield opened


def by_hand(live, url):
    """A function that does what the notifier's threads would, until nothing is left."""
    (target,) = parse_targets([url])
    sender = Notifier(live.core.database, [target], PUBLIC)

    def work(rounds=3):
        sender.announce()
        for _ in range(rounds):
            sender.deliver(target)

    return work


def start(live, *urls):
    Notifier(live.core.database, parse_targets(urls), PUBLIC).start(live.core.every)


def test_an_incident_and_its_rollback_are_one_message_with_a_link(collector, inbox):
    work = by_hand(collector, inbox.target)
    sender = healthy_run(collector, name="grpo-7b")
    order = break_run(sender).orders[0]
    incident = collector.get("run", "incidents")[0]
    # The trainer is back at work before anyone is told.
    again = Sender(collector, branch_step=20, parent_id=sender.attempt_id, command_id=order.id, run_name="grpo-7b")
    again.send(*steps(21, 40))
    work()
    (message,) = inbox.received
    assert message["title"] == f"grpo-7b: Critical: {incident['title']}"
    assert message["type"] == "failure"
    assert "Rollback to step 20 requested" in message["message"]
    assert "Rollback to step 20 done" in message["message"]
    assert message["message"].endswith(f"{PUBLIC}/ui/runs/run/incidents/{incident['id']}")
    assert TOKEN not in str(message)


def test_pauses_failed_commands_and_crashes_are_told_but_not_a_persons_own_click(collector, inbox):
    work = by_hand(collector, inbox.target)
    sender = healthy_run(collector, on_critical="pause")
    command = collector.post("run", "rollback").json()
    work()
    assert inbox.received == []
    sender.send({"type": "command", "id": command["id"], "outcome": "failed", "detail": "The disk is gone."})
    work()
    break_run(sender)
    work()
    sender.send({"type": "state", "state": "failed", "detail": "CUDA out of memory"})
    work()
    failed, paused, crashed = (each["message"] for each in inbox.received)
    assert "Rollback to step 20 failed. The disk is gone." in failed
    assert "Pause requested" in paused
    assert "CUDA out of memory" in crashed


def test_a_refused_message_is_retried_after_a_restart_and_the_url_stays_secret(collector, inbox, caplog):
    caplog.set_level(logging.INFO)
    inbox.status = 503
    work = by_hand(collector, inbox.target)
    break_run(healthy_run(collector))
    work(rounds=2)
    assert (inbox.requests, inbox.received) == (2, [])
    assert scrape(collector)("steadyrun_notifications_retrying")[0] > 0
    collector.stop()
    inbox.status = 200
    by_hand(collector.start(), inbox.target)()
    assert len(inbox.received) == 1
    assert scrape(collector)("steadyrun_notifications_retrying") == [0]
    assert "target 1 (JSON) did not take" in caplog.text
    assert "s3cret" not in caplog.text


def test_a_message_that_a_killed_collector_had_claimed_goes_out_when_its_lease_ends(collector, inbox):
    (target,) = parse_targets([inbox.target])
    work = by_hand(collector, inbox.target)
    break_run(healthy_run(collector))
    work(rounds=0)
    assert Notifier(collector.core.database, [target], PUBLIC)._claim(target, "run")
    work()
    assert inbox.received == []
    with collector.core.database.write() as db:
        db.execute(update(Notification).values(due_at=Notification.due_at - notifier.LEASE_SECONDS))
    work()
    assert len(inbox.received) == 1


def test_two_collectors_tell_each_thing_once_and_a_hanging_target_delays_nothing(collector, inbox):
    with Inbox() as hanging, Live(collector.database_url) as second:
        hanging.open.clear()
        for live in (collector, second):
            start(live, f"{hanging.target}?rto=30", inbox.target)
        for number in range(8):
            break_run(healthy_run(collector, f"run{number}"))

        def unsent():
            with collector.core.database.read() as db:
                mine = Notification.target_id == parse_targets([inbox.target])[0].id
                return db.scalar(select(func.count()).where(mine, Notification.state.in_(["waiting", "sending"])))

        wait_for(lambda: len(inbox.received) >= 8 and not unsent() and hanging.requests, 20)
        assert not hanging.received
        hanging.open.set()
    assert sorted(each["title"].split(":")[0] for each in inbox.received) == [f"run{number}" for number in range(8)]


def test_an_acknowledged_incident_is_not_told_and_a_silenced_one_waits(collector, inbox):
    work = by_hand(collector, inbox.target)
    break_run(healthy_run(collector, "seen", on_critical="alert"))
    collector.post("seen", f"incidents/{collector.get('seen', 'incidents')[0]['id']}/acknowledge").raise_for_status()
    sender = healthy_run(collector, on_critical="alert")
    collector.post("run", "silences", seconds=600)
    break_run(sender)
    work()
    assert inbox.received == []
    collector.post("run", "silences", seconds=0)
    work()
    assert [each["title"][:13] for each in inbox.received] == ["run: Critical"]


def test_an_end_is_told_only_after_its_beginning_and_not_at_once(collector, inbox, monkeypatch):
    monkeypatch.setattr(notifier, "QUIET_SECONDS", 1)
    work = by_hand(collector, inbox.target)
    sender = healthy_run(collector, on_critical="alert")
    break_run(sender)
    untold_at = time.time()
    work()
    sender.send(*steps(71, 400))
    wait_for(lambda: work() or len(inbox.received) > 1)
    assert time.time() - untold_at >= 1
    assert [each["type"] for each in inbox.received] == ["failure", "success"]


def test_history_is_not_news(collector, inbox):
    break_run(healthy_run(collector, "before-the-target-was-added"))
    work = by_hand(collector, inbox.target)
    for run_id, fields in {"imported": {"live": False}, "followed": {"caught_up": False}}.items():
        sender = Sender(collector, run_id)
        for first in range(1, 2000, 400):
            sender.send(*steps(first, first + 59), **fields)
            break_run(sender, first + 60, **fields)
            sender.send(*steps(first + 70, first + 399), **fields)
        assert len(collector.get(run_id, "incidents")) >= 5
    work()
    assert inbox.received == []


def test_a_runs_name_is_no_mention_and_no_link(collector, inbox):
    work = by_hand(collector, inbox.target)
    break_run(healthy_run(collector, name="<!channel> @everyone <http://a|b> [c](http://d)"))
    work()
    title = inbox.received[0]["title"]
    assert "channel" in title and "everyone" in title
    assert not re.search(r"<\S|@\w|\]\(", title)


def test_email_arrives_as_plain_text(collector):
    mails = []

    class Handler:
        async def handle_DATA(self, server, session, envelope):
            mails.append(message_from_bytes(envelope.content, policy=policy.default))
            return "250 OK"

    port = free_port()
    smtp = Controller(Handler(), hostname="127.0.0.1", port=port, server_hostname="localhost")
    smtp.start()
    try:
        work = by_hand(collector, f"mailto://127.0.0.1:{port}?from=steadyrun@example.com&to=oncall@example.com")
        healthy_run(collector).send({"type": "state", "state": "failed", "detail": "a < b & <img src=x>\r\nBcc: c"})
        work()
    finally:
        smtp.stop()
    (mail,) = mails
    assert mail["Subject"].startswith("run: Failed.") and mail["Bcc"] is None
    assert mail.get_content_type() == "text/plain"
    assert "a < b &" in mail.get_content() and f"{PUBLIC}/ui/runs/run" in mail.get_content()


def test_a_bad_target_is_named_by_its_number_alone(collector, caplog):
    with pytest.raises(SteadyrunError, match="target 2 is not") as raised:
        parse_targets(["json://127.0.0.1/", "slak://s3cret"])
    assert "s3cret" not in str(raised.value) + caplog.text


def test_the_notify_command_says_which_target_failed(inbox):
    with Inbox() as broken:
        broken.status = 404
        result = steadyrun("notify", STEADYRUN_NOTIFY=f" {inbox.target}\n{broken.target}")
    assert result.returncode == 1 and len(inbox.received) == 1
    assert result.stdout.startswith("target 1 (JSON): sent\ntarget 2 (JSON): failed")

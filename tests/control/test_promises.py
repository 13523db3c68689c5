"""Whatever trainers, people and the network do, in whatever order, the collector keeps its promises."""

import itertools
from collections import Counter
from contextlib import suppress

import msgpack
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from monitor import views
from monitor.api.ingest import decode
from monitor.collector import Collector
from monitor.commands import POLICY
from monitor.errors import Conflict
from tests.control.trainers import RULES, Trainer
from tests.support import TOKEN, setup_record

PROGRESS = {"pending": 0, "delivered": 1, "done": 2, "failed": 2}
# A user's rule ends its incident after this many clean steps.
CALM = 5

choices = st.integers(0, 30)
mostly = st.sampled_from([True, True, True, False])


def pick(items, choice):
    """Small choices are the newest."""
    return items[-1 - choice % len(items)]


class World:
    """Two collectors on one database, shared by all examples, and a count of what those got to try."""

    def __init__(self, database_url):
        self.url, self.core, self.other = database_url, Collector(TOKEN, database_url), Collector(TOKEN, database_url)
        self.numbers, self.reached = itertools.count(), Counter()

    def restart(self):
        self.core.close()
        self.core = Collector(TOKEN, self.url)


class Promises(RuleBasedStateMachine):
    def __init__(self, world):
        super().__init__()
        self.world, self.run_id = world, f"run{next(world.numbers)}"
        self.trainers, self.folder, self.batches = [], {}, []
        # What the collector has been told: the writer, whether it is paused, and the commands that it has settled.
        self.writer, self.paused, self.settled, self.attempts = None, False, set(), []
        self.carried_out, self.pinned, self.dismissed, self.silenced = set(), set(), False, False
        # What the collector showed when last asked.
        self.commands, self.checkpoints = {}, {}

    @property
    def core(self):
        return self.world.core

    # What happens.

    @initialize(
        mode=st.sampled_from(["recover"] * 6 + ["pause", "alert"]),
        budget=st.sampled_from([1, 2, 3, 0]),
        breakdowns=st.sampled_from([2, 1, 0]),
        prompt=mostly,
    )
    def start(self, mode, budget, breakdowns, prompt):
        self.mode, self.budget, self.spent = mode, budget, 0
        self.setup = setup_record(on_critical=mode, max_rollbacks=budget, rule_overrides={"rules": RULES})
        self.trainers.append(Trainer(self.run_id, self.setup, self.folder))
        self.flush(self.trainers[0])
        for _ in range(breakdowns):
            self.break_down(0, 25, prompt)

    @rule(
        who=choices,
        clean=st.sampled_from([9, 0, 1, 4, 25]),
        then=st.lists(st.sampled_from(["bad", "odd", "clean"]), max_size=4),
        finite=mostly,
        online=mostly,
        prompt=mostly,
    )
    def train(self, who, clean, then, finite, online, prompt):
        trainer = self.trainer(who)
        self.boundary(trainer)
        if trainer.alive and not trainer.paused:
            for kind in ["clean"] * clean + then:
                trainer.train(kind, finite or kind != "bad")
        if online:
            self.flush(trainer)
        if online and prompt:
            self.boundary(trainer)
            self.flush(trainer)

    @rule(who=choices, clean=st.sampled_from([14, 7, 2]), prompt=mostly)
    def break_down(self, who, clean, prompt):
        self.train(who, clean, ["bad"], finite=True, online=True, prompt=prompt)

    @rule(who=choices, most=st.integers(1, 12), answered=mostly)
    def send_some(self, who, most, answered):
        trainer = self.trainer(who)
        self.send(trainer, most, answered=answered)

    @rule(which=choices)
    def repeat_a_request(self, which):
        """A proxy sends it again, and its reply goes nowhere."""
        self.ingest(*pick(self.batches, which))

    @rule(which=choices)
    def upload_a_dead_trainers_spool(self, which):
        if left := [each for each in self.trainers if each.spool and not each.alive]:
            self.flush(pick(left, which))

    @rule(same_machine=mostly, killed=mostly)
    def start_another_trainer(self, same_machine, killed):
        for trainer in self.trainers if killed else ():
            trainer.alive = False
            if same_machine:
                self.flush(trainer)
        verdicts, last = self.core.intake.verdicts(self.run_id), self.trainers[-1].attempt
        usable = [each for each in self.folder.values() if not (each.deleted or each.damaged) and last.inherits(each)]
        healthy = [each for each in usable if each.id in verdicts and verdicts[each.id].health == "healthy"]
        start = next(iter(self.folder.values()))
        self.trainers.append(Trainer(self.run_id, self.setup, self.folder, [start, *healthy][-1]))
        self.flush(self.trainers[-1])

    @rule(trouble=st.booleans(), killed=st.booleans(), at_once=mostly)
    def replace_a_trainer_that_is_cut_off(self, trouble, killed, at_once):
        """It may have had a rollback in hand, and it goes on for a while unheard."""
        if trouble:
            self.break_down(0, 14, prompt=False)
        trainer = self.trainer(0)
        self.train(0, 7, [], finite=True, online=False, prompt=False)
        self.start_another_trainer(same_machine=False, killed=killed)
        if at_once:
            self.flush(trainer)

    @rule()
    def restart_the_collector(self):
        before = self.core.queries.incidents(self.run_id)
        self.world.restart()
        assert self.core.queries.incidents(self.run_id) == before

    @rule()
    def go_to_the_other_collector(self):
        """What it remembers of the run is out of date."""
        self.world.core, self.world.other = self.world.other, self.world.core

    @rule(which=choices)
    def damage_a_checkpoint(self, which):
        saved = pick(list(self.folder.values()), which)
        saved.damaged = saved.kind != "start"

    @rule(action=st.sampled_from(["resume", "pause", "resume", "stop"]), key=st.sampled_from([None, "a", "b"]))
    def ask(self, action, key):
        with suppress(Conflict):
            self.core.controls.command(self.run_id, action, views.CommandRequest(idempotency_key=key), "ada")

    @rule(which=st.none() | choices, force=st.booleans())
    def roll_back_by_hand(self, which, force):
        name = None if which is None else pick(list(self.checkpoints), which)
        with suppress(Conflict):
            request = views.RollbackRequest(checkpoint_id=name, force=force)
            command = self.core.controls.command(self.run_id, "rollback", request, "ada")
            assert name in (None, command.checkpoint_id)
            if command.id not in self.commands:
                self.world.reached["rollback by hand"] += 1
                self.check_target(command, named=name is not None, forced=force and name is not None)

    @rule(which=choices, pinned=mostly)
    def pin(self, which, pinned):
        name = pick(list(self.checkpoints), which)
        with suppress(Conflict):
            self.core.controls.pin(self.run_id, name, pinned, "ada")
            (self.pinned.add if pinned else self.pinned.discard)(name)

    @rule(which=choices, dismiss=st.booleans())
    def acknowledge(self, which, dismiss):
        if incidents := self.core.queries.incidents(self.run_id):
            incident = self.core.controls.acknowledge(self.run_id, pick(incidents, which).id, "ada", dismiss=dismiss)
            self.dismissed = self.dismissed or (dismiss and incident.severity == "critical")

    @rule(on=st.booleans())
    def silence(self, on):
        self.silenced = on
        self.core.controls.silence(self.run_id, views.SilenceRequest(seconds=3600 * on), "ada")

    def trainer(self, who):
        return pick([each for each in self.trainers if each.alive] or self.trainers, who)

    def boundary(self, trainer):
        while trainer.alive and trainer.orders and not trainer.fenced:
            if order := trainer.obey():
                assert order.id not in self.carried_out, "a command ran twice"
                self.carried_out.add(order.id)

    def flush(self, trainer):
        self.send(trainer)
        while trainer.spool:
            self.send(trainer)

    def send(self, trainer, most=1000, *, answered=True):
        """Unanswered, the records stay in the spool and go again, perhaps with more behind them."""
        attempt, first = trainer.spool[0][:2] if trainer.spool else (trainer.attempt, trainer.attempt.written)
        sent = [entry for entry in trainer.spool[:most] if entry[0] is attempt]
        batch = {"origin": attempt.origin, "first": first, "records": [record for _, _, record, _ in sent]}
        batch |= {"live": trainer.alive, "caught_up": len(sent) == len(trainer.spool)}
        self.hear(attempt, sent, trainer.alive)
        self.world.reached["late spool"] += not trainer.alive and attempt is not self.writer
        self.batches.append((attempt, batch))
        reply = self.ingest(attempt, batch)
        if answered:
            del trainer.spool[: len(sent)]
            if trainer.alive:
                trainer.receive(reply)

    def hear(self, attempt, sent, live):
        """What the collector should now know."""
        if not attempt.known:
            attempt.known = True
            self.attempts.append(attempt)
            # A trainer that has lost the run does not win it back by finishing a rollback.
            entitled = attempt.order is None or attempt.order.attempt_id == self.writer.id
            if self.writer is None or (entitled and (live or attempt.began > self.writer.began)):
                self.writer, self.paused = attempt, False
                self.spent += bool(attempt.order and self.commands[attempt.order.id].actor == POLICY)
        for _, number, record, step in sent:
            if number >= attempt.heard:
                attempt.heard = number + 1
                if step:
                    step.arrived = True
                elif record["type"] == "command":
                    self.settled.add(record["id"])
                elif record["type"] == "state" and attempt is self.writer:
                    self.paused = record["state"] != "running"

    # What must hold.

    def ingest(self, attempt, batch):
        reply = self.core.intake.ingest(decode(msgpack.packb(batch)))
        assert reply.fenced == (batch["live"] and attempt is not self.writer), "a run has one writer"
        self.world.reached["fenced"] += reply.fenced
        for order in reply.orders:
            assert batch["live"] and order.attempt_id == attempt.id == self.writer.id
            assert order.id not in self.settled
        for command in self.core.queries.commands(self.run_id):
            if command.actor == POLICY and command.id not in self.commands:
                assert batch["live"] and batch["caught_up"], "only a run's present is acted on"
                self.check_automatic(command)
        self.commands_only_move_forward()
        self.checkpoints_are_judged_and_kept()
        if batch["live"] and batch["caught_up"] and attempt is self.writer:
            self.check_trouble_is_met()
        return reply

    def check_trouble_is_met(self):
        onset, excused = self.onset(), self.mode == "alert" or self.paused or self.silenced or self.dismissed
        if self.writer.origin["branch_step"] < onset < float("inf") and not excused:
            mine = [each for each in self.commands.values() if self.attempts[each.attempt - 1] is self.writer]
            assert any(PROGRESS[each.state] < 2 or (each.actor == POLICY and each.from_step >= onset) for each in mine)

    def check_automatic(self, command):
        self.world.reached[f"automatic {command.action}"] += 1
        recent = self.writer.history()[-CALM:]
        assert any(each.kind == "bad" for each in recent), "a warning, or trouble that is over, never acts"
        assert not (self.silenced or self.paused)
        assert command.action in {"alert": (), "pause": ("pause",), "recover": ("pause", "rollback")}[self.mode]
        if command.action == "rollback":
            self.check_target(command, named=False, forced=False)
            assert command.remedies.names(), "a rollback comes with a change"
            assert self.spent < self.budget

    def check_target(self, command, *, named, forced):
        saved = self.folder[command.checkpoint_id]
        assert saved.finite and saved.kind != "postmortem"
        assert saved.id not in self.checkpoints or self.checkpoints[saved.id].available
        assert forced or self.dismissed or not saved.bad, "a tainted checkpoint takes force"
        if not named:
            assert self.writer.inherits(saved)
        if not (named or self.dismissed):
            assert saved.step < self.onset()

    def onset(self):
        """The first step of the trouble that the run is in now."""
        history, onset, calm = self.writer.history(), float("inf"), 0
        for each in reversed(history):
            onset, calm = (each.step, 0) if each.kind == "bad" else (onset, calm + 1)
            if calm >= CALM:
                break
        return onset

    @invariant()
    def commands_only_move_forward(self):
        now = {each.id: each for each in self.core.queries.commands(self.run_id)}
        for name, before in self.commands.items():
            assert now[name].state == before.state or PROGRESS[now[name].state] > PROGRESS[before.state]
            assert (now[name].action, now[name].checkpoint_id) == (before.action, before.checkpoint_id)
        for command in now.values():
            assert command.state != "done" or command.id in self.carried_out
            if PROGRESS[command.state] < 2:
                mine = self.attempts[command.attempt - 1] is self.writer
                assert mine or command.id == self.writer.origin["command_id"], "an earlier attempt's command is refused"
        self.commands = now

    @invariant()
    def checkpoints_are_judged_and_kept(self):
        now = {each.id: each for each in self.core.queries.checkpoints(self.run_id)}
        released = [name for name, each in now.items() if not each.available and each.gone != "damaged"]
        released = [name for name in released if name not in self.checkpoints or self.checkpoints[name].available]
        present = [each for each in now.values() if each.available or each.id in released]
        healthy = [each for each in present if each.health == "healthy"]
        mine = [each for each in healthy if self.writer.inherits(self.folder[each.id])]
        needed = self.pinned | {each.id for each in now.values() if each.kind == "start"}
        needed |= {each.checkpoint_id for each in self.commands.values() if PROGRESS[each.state] < 2}
        needed |= {each.id for each in sorted(mine, key=lambda each: each.step)[-1:]}
        assert needed.isdisjoint(released)
        self.world.reached["released"] += len(released)
        for each in healthy:
            saved = self.folder[each.id]
            assert saved.finite and saved.kind != "postmortem" and (self.dismissed or not saved.bad)
            followers = [attempt for attempt in self.attempts if attempt is saved.attempt or attempt.source is saved]
            assert any(step.arrived and step.step > saved.step for attempt in followers for step in attempt.steps)
        for name, before in self.checkpoints.items():
            assert before.available or not now[name].available, "its trainer may already have deleted it"
        self.checkpoints = now

    @invariant()
    def the_writers_history_is_whole(self):
        self.check_history(self.writer, None)

    def teardown(self):
        for number, attempt in enumerate(self.attempts, 1):
            self.check_history(attempt, number)

    def check_history(self, attempt, number):
        series = self.core.queries.series(self.run_id, ["mark"], attempt=number)["mark"]
        stored = list(zip(series.steps, series.values, strict=True))
        assert stored == [(each.step, each.mark) for each in attempt.history()]


@pytest.mark.parametrize("examples", [8, pytest.param(40, marks=pytest.mark.chaos)])
def test_the_promises_hold_in_any_order_of_events(database_url, examples):
    world = World(database_url)
    # Shrinking would outlast the test's timeout.
    chosen = settings(
        max_examples=examples, stateful_step_count=40, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    try:
        run_state_machine_as_test(lambda: Promises(world), settings=chosen)
    finally:
        world.core.close()
        world.other.close()
    wanted = {"automatic rollback", "automatic pause", "released"}
    assert wanted <= (+world.reached).keys()

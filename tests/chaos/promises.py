"""The checker: what the trainers' journals say they did, against what the collector and the disk hold."""

import re
from collections import Counter
from pathlib import Path

from tests.chaos.trainer import TICKETS_PER_LIFE, Training
from trainer_agent.recovery.torch_state import TorchState


class Promises:
    def __init__(self, world):
        self._world = world
        # What an earlier check could read was acknowledged, and must stay.
        self._read = set()
        self._loaded = set()
        self._had_healthy = False

    def check(self, *, lost=(), damaged=()):
        """With the collector up and the trainers either running or gone.

        `lost` are tickets, and `damaged` are checkpoints' ids, that the test itself has destroyed.
        """
        self._no_process_was_harmed()
        self._no_step_is_lost_or_doubled(set(lost))
        self._no_command_ran_twice()
        self._every_load_was_right()
        self._no_healthy_checkpoint_is_lost(damaged)

    def _no_process_was_harmed(self):
        for process in self._world.processes:
            assert process.status in {None, *process.allowed}, f"a process crashed\n{process.said}"
        for ranks in self._world.lives:
            # A rank whose peer is killed gets an error from gloo.
            assert len(ranks) > 1 or "Traceback" not in ranks[0].said or 1 in ranks[0].allowed, ranks[0].said
            if ranks[0].status is None and len(ranks[0].events("paused")) == len(ranks[0].events("resumed")):
                ranks[0].expect("step")

    def _no_step_is_lost_or_doubled(self, lost):
        world, leaders = self._world, [ranks[0] for ranks in self._world.lives]
        owed = set(self._read)
        for leader in leaders:
            last = max((each["ticket"] for each in leader.events("acknowledged")), default=0)
            # The tests deliver what a trainer that ended by itself has left, before they check.
            owed |= {each["ticket"] for each in leader.events("step") if each["ticket"] <= last or leader.status == 0}
        stored = []
        for attempt in (world.get() or {}).get("attempts", []):
            series = world.get("series", name="ticket", attempt=attempt["number"], start=attempt["branch_step"] + 1)
            stored += zip(map(int, series["values"]), series["steps"], strict=True)
        taken = self._steps()
        tickets = Counter(ticket for ticket, _ in stored)
        assert not [ticket for ticket, count in tickets.items() if count > 1], "steps are doubled"
        assert not [each for each in stored if taken[each[0]]["step"] != each[1]], "steps are misnumbered"
        # A kill may cost a process its last steps, but never one before a step that arrived.
        owed |= {ticket - 1 for ticket in tickets if ticket % TICKETS_PER_LIFE > 1}
        assert not sorted(owed - tickets.keys() - lost), "steps are lost"
        self._read = set(tickets)
        line = world.get("series", name="ticket")["steps"]
        if lost:
            assert line == sorted(set(line)), "the run's history repeats itself"
        else:
            assert line == list(range(1, len(line) + 1)), "the run's history has holes or repeats itself"
            assert not [each["message"] for each in world.get("events", limit=1000) if each["kind"] == "gap"]

    def _no_command_ran_twice(self):
        world, obeyed = self._world, Counter()
        for ranks in world.lives:
            said = re.findall(r"steadyrun: (\w+) after step \d+: (.*)", ranks[0].said)
            # A pause that outlived its trainer is announced again by the next.
            inherited = said[:1] if (journal := _kinds(ranks[0], "paused", "step")) and journal[0] == "paused" else []
            obeyed += Counter(said) - Counter(inherited)
            for load in ranks[0].events("loaded"):
                assert len(set(load["seeds"])) == len(load["seeds"]), "a remedy was applied twice"
        commands, attempts = world.get("commands"), (world.get() or {}).get("attempts", [])
        assert not obeyed - Counter((each["action"], each["reason"]) for each in commands), "a command ran twice"
        carried_out = Counter(each["command_id"] for each in attempts if each["command_id"])
        assert set(carried_out.values()) <= {1}, "a rollback started two attempts"
        for command in commands:
            if command["state"] == "done":
                said = any(f": {command['reason']}\n" in ranks[0].said for ranks in world.lives)
                assert said, f"a command that is done never ran: {command}"
            if command["action"] == "rollback" and command["remedies"]["reseed"] in self._seeds():
                assert command["id"] in carried_out, f"a rollback took effect, but the audit trail denies it: {command}"

    def _seeds(self):
        """The remedies in force in attempts that the collector has steps of."""
        seeds = set()
        for ranks in self._world.lives:
            last = []
            for event in list(ranks[0].journal):
                last = event.get("seeds", last)
                if event["event"] == "step" and event["ticket"] in self._read:
                    seeds.update(last)
        return seeds

    def _every_load_was_right(self):
        for process in (rank for ranks in self._world.lives for rank in ranks):
            for load in process.events("loaded"):
                self._is_state_after(load["step"], load["ticket"], load["digest"])

    def _no_healthy_checkpoint_is_lost(self, damaged):
        world = self._world
        healthy = [each for each in world.healthy() if each["id"] not in damaged]
        assert healthy or not self._had_healthy, "the run has no healthy checkpoint any more"
        self._had_healthy = bool(healthy)
        spoiled = [each["id"] for each in world.get("checkpoints") if each["gone"] == "damaged"]
        assert set(spoiled) <= set(damaged), "a sound checkpoint was given up as damaged"
        for checkpoint in healthy:
            try:
                self._load(checkpoint)
            except Exception:
                # Retention may have released it since we asked.
                if checkpoint["id"] in [each["id"] for each in world.healthy()]:
                    raise

    def _load(self, checkpoint):
        folder = Path(checkpoint["path"])
        files = frozenset((path, path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*"))
        if files not in self._loaded:
            training = Training()
            TorchState(training.state, distributed=False).load(folder)
            self._is_state_after(checkpoint["step"], training.ticket, training.digest())
            self._loaded.add(files)

    def _is_state_after(self, step, ticket, digest):
        wanted = self._steps()[ticket] if ticket else {"step": 0, "digest": Training().digest()}
        assert (step, digest) == (wanted["step"], wanted["digest"]), "a checkpoint holds another state than was saved"

    def _steps(self):
        return {each["ticket"]: each for ranks in self._world.lives for rank in ranks for each in rank.events("step")}


def _kinds(process, *kinds):
    return [each["event"] for each in process.journal if each["event"] in kinds]

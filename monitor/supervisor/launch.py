"""One start of the command: its process, and the step records that come out of it."""

import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from monitor.logs.entries import Entry, Reading, printable
from monitor.logs.objects import parse_json, read_json
from monitor.supervisor.child import Child
from monitor.supervisor.command import Command
from monitor.supervisor.feed import Feed
from trainer_agent.errors import warn
from trainer_agent.integrations.relay import FOLDER_VARIABLE, Relay
from trainer_agent.protocol import MAX_NAME_LENGTH, SetupRecord, StepRecord


class Launch:
    def __init__(
        self, command: Command, variables: Mapping[str, str], reading: Reading, log: Path | None, *, exact: bool
    ) -> None:
        """With `exact`, steps are matched to checkpoints, so rows that name none cannot just be counted."""
        self.reading, self._exact = reading, exact
        self._feed = Feed(reading, log)
        self._folder = tempfile.TemporaryDirectory(prefix="steadyrun-run-")
        self._relay = Relay(Path(self._folder.name))
        # What a guard inside the trainer said of itself. Its records then replace the output's.
        self.guard: SetupRecord | None = None
        self._step: int | None = None
        self._previous: Entry | None = None
        self._stepless = self._stepped = False
        # Python holds back what it prints to a pipe.
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, **variables, FOLDER_VARIABLE: self._folder.name}
        self.child = Child(command.words, environment, self._feed.hear)

    def records(self) -> Iterator[StepRecord]:
        """What has come since the last call; once the process has exited, all the rest."""
        if self.child.wait(0):
            self._feed.finish()
        for record in self._relay.receive():
            if record["type"] == "setup":
                self.guard = SetupRecord.model_validate(record)
            else:
                yield StepRecord.model_validate(record)
        for entry in self._feed.take():
            # Each node's first rank may print the same line.
            if not self.guard and entry != self._previous and (step := self._step_of(entry)) is not None:
                yield _record(step, entry)
            self._previous = entry

    def history(self, state: Path, after: int) -> Iterator[StepRecord]:
        """From a trainer_state.json, the steps that the output did not number."""
        if not self._stepped and not self.guard:
            for entry in read_json(parse_json(state.read_text()), Reading()):
                if entry.step is not None and entry.step > after:
                    yield _record(entry.step, entry)

    def can_pause(self, command: Command, *, on_ray: bool) -> bool:
        """A frozen driver does not hold up a job on a cluster that it only connected to."""
        on_ray = on_ray or self.reading.format in ("verl console", "NeMo-RL console")
        local = not command.runs_elsewhere and (not on_ray or any(map(_is_raylet, self.child.family())))
        return local or self.guard is not None

    def pause(self, paused: bool) -> None:
        if self.guard:
            self._relay.hold(paused)
        elif paused:
            self.child.freeze()
        if not paused:
            self.child.thaw()

    def close(self) -> None:
        self.child.thaw()  # Its descendants, if it was killed in a pause.
        self._feed.finish()
        self._folder.cleanup()

    def _step_of(self, entry: Entry) -> int | None:
        step = entry.progress if entry.step is None else entry.step
        training = self.reading.is_training(entry.values) and "train_runtime" not in entry.values
        if step is not None and (training or entry.step is not None):
            self._step, self._stepped = step, self._stepped or training
        elif training and not self._stepped and not self._exact:
            self._step = (self._step or 0) + 1
        elif training:
            if not (self._stepped or self._stepless):
                warn("the output names no steps and has no progress bar, so metrics are read from each checkpoint")
            self._stepless = True
            return None
        return self._step


def _record(step: int, entry: Entry) -> StepRecord:
    values = {printable(key)[:MAX_NAME_LENGTH] or "unnamed": [value] for key, value in entry.values.items()}
    return StepRecord(step=step, time=time.time(), values=values)


def _is_raylet(process: psutil.Process) -> bool:
    try:
        return bool(process.name() == "raylet")
    except psutil.Error:
        return False

"""One run's attempts, incidents, checkpoints and commands, and what follows from them together."""

import math
import time
from collections.abc import Sequence
from functools import cached_property

from sqlalchemy.orm import Session

from monitor.control import health, retention
from monitor.control.health import PROBATION_STEPS
from monitor.control.policy import Rates
from monitor.rules import signal_for
from monitor.store import runs
from monitor.store.reading import read_series
from monitor.store.runs import OPEN_COMMAND, Stretch
from monitor.store.tables import Attempt, Checkpoint, Command, Incident, Run
from monitor.store.writing import series_ids
from trainer_agent.protocol import Signal, Verdict

# How many steps around a checkpoint show what was normal then.
NORMAL_STEPS = 20


class Situation:
    """Reads each table at most once, so make a new one after adding rows."""

    def __init__(self, db: Session, run: Run) -> None:
        self.db, self.run = db, run

    @classmethod
    def of_all(cls, db: Session, found: Sequence[Run]) -> list["Situation"]:
        """With one query to each table, however many runs there are."""
        situations, ids = [cls(db, run) for run in found], [run.id for run in found]
        attempts, incidents, checkpoints, commands = (runs.rows_of(db, table, ids) for table in runs.PARTS)
        for each, run_id in zip(situations, ids, strict=True):
            each.attempts = {attempt.id: attempt for attempt in attempts[run_id]}
            each.incidents, each.checkpoints, each.commands = incidents[run_id], checkpoints[run_id], commands[run_id]
        return situations

    @cached_property
    def attempts(self) -> dict[str, Attempt]:
        return runs.attempts_of(self.db, self.run.id)

    @cached_property
    def line(self) -> list[Stretch]:
        return runs.lineage(self.attempts, self.run.attempt_id)

    @cached_property
    def incidents(self) -> list[Incident]:
        return runs.incidents_of(self.db, self.run.id)

    @cached_property
    def checkpoints(self) -> list[Checkpoint]:
        return runs.present_checkpoints(self.db, self.run.id)

    @cached_property
    def commands(self) -> list[Command]:
        return runs.commands_of(self.db, self.run.id)

    @property
    def open_commands(self) -> list[Command]:
        return [command for command in self.commands if command.state in OPEN_COMMAND]

    @property
    def open_incidents(self) -> list[Incident]:
        """Worst first."""
        found = (each for each in self.incidents if each.status == "open" and not each.dismissed)
        return sorted(found, key=lambda each: (each.severity != "critical", each.onset_step))

    def silenced(self, incident: Incident) -> bool:
        return any(self.run.silences.get(rule, 0) > time.time() for rule in (incident.rule, "*"))

    def review(self, *, release: bool = False) -> None:
        """Update the checkpoints' health and the run's headline. With `release`, also let needless checkpoints go."""
        worst = next(iter(self.open_incidents), None)
        _change(self.run, "severity", worst and worst.severity)
        _change(self.run, "headline", worst.title if worst else "")
        if not self.checkpoints:
            return
        verdicts = health.judge(self.checkpoints, self.attempts, self.incidents)
        for checkpoint in self.checkpoints:
            _change(checkpoint, "health", verdicts[checkpoint.id])
        targets = {command.checkpoint_id for command in self.open_commands}
        reasons = retention.reasons_to_keep(self.checkpoints, self.line, self.incidents, targets)
        for checkpoint in self.checkpoints:
            _change(checkpoint, "kept_because", reasons.get(checkpoint.id, ""))
            # One whose attempt is unknown here has not been judged at all.
            if release and checkpoint.id not in reasons and checkpoint.attempt_id in self.attempts:
                checkpoint.keep = False

    def verdicts(self) -> dict[str, Verdict]:
        return {each.id: Verdict(health=each.health, keep=each.keep) for each in self.checkpoints}

    def target(self) -> Checkpoint | None:
        """Where a rollback goes by default: before the open critical incidents, or else before the open warnings."""
        relevant = health.harmful(self.open_incidents)
        criticals = [each for each in relevant if each.severity == "critical"]
        onset = min((each.onset_step for each in criticals or relevant), default=math.inf)
        # The starting checkpoint precedes all training, whatever step the first symptom was logged at.
        onset = max([onset, *(each.step + 1 for each in self.checkpoints if each.kind == "start")])
        found = health.last_healthy(self.checkpoints, self.line, onset)
        return found or (None if criticals else health.last_healthy(self.checkpoints, self.line))

    def rates(self, target: Checkpoint) -> Rates:
        # The start has no steps before it, so those that vouched for it stand in.
        safe_until = target.step + (PROBATION_STEPS if target.kind == "start" else 0)
        safe = self.values(self.line, Signal.LEARNING_RATE, safe_until - NORMAL_STEPS, safe_until)
        since = self.values(self.line, Signal.LEARNING_RATE, safe_until + 1, self.run.step)
        # Midway through a warm-up, the target's rate may be far below what the run bore without trouble.
        onset = min((each.onset_step for each in health.harmful(self.open_incidents)), default=0)
        borne = self.values(self.line, Signal.LEARNING_RATE, safe_until + 1, onset - 1)
        return Rates(max([0.0, *safe, *(rate / 2 for rate in borne)]), max([0.0, *since]))

    def values(self, line: list[Stretch], signal: Signal, first_step: int, last_step: int) -> list[float]:
        """A signal's finite values, under its own name or else another framework's."""
        names = sorted(name for kind, name in series_ids(self.db, self.run.id) if kind == "values")
        name = signal.value if signal in names else next((each for each in names if signal_for(each) == signal), None)
        if name is None:
            return []
        _, values = read_series(self.db, line, [name], first_step, last_step)[name]
        return [value for value in values.tolist() if math.isfinite(value)]


def _change(row: object, column: str, value: object) -> None:
    # A row that is assigned to costs time at the next flush, even if the value is the same.
    if getattr(row, column) != value:
        setattr(row, column, value)

"""Runs the live rules over a log, attempt by attempt."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monitor.logs.entries import LogError, Reading
from monitor.logs.log import Attempt, Log
from monitor.rules import Engine, Incident, RuleSet, Sample
from monitor.rules.coverage import missing_inputs
from monitor.rules.custom import PREFIX
from trainer_agent.protocol import Signal


@dataclass
class Report:
    file: str
    log: Log
    # Each time that an incident opened or escalated, with the attempt's number.
    alarms: list[tuple[int, Incident]] = field(default_factory=list)
    # Each incident as it last stood, by the attempt in which it was raised and its key.
    incidents: dict[tuple[int, str], Incident] = field(default_factory=dict)
    # Logged key -> signal, and rule -> the signals of which it needed one.
    recognised: dict[str, str] = field(default_factory=dict)
    lacking: dict[str, list[str]] = field(default_factory=dict)

    @property
    def critical(self) -> bool:
        return any(incident.severity == "critical" for _, incident in self.alarms)

    def as_json(self) -> dict[str, Any]:
        fields = {"rule", "severity", "step", "onset_step", "cause"}
        restarted = len(self.log.attempts) > 1
        incidents = [
            incident.model_dump(include=fields) | ({"attempt": attempt} if restarted else {})
            for attempt, incident in self.alarms
        ]
        return {"file": self.file, "incidents": incidents}


def reading_for(rules: RuleSet, run: str | None = None) -> Reading:
    watched = frozenset(rule.series for rule in rules.rules.values() if rule.enabled)
    return Reading({key: signal.value for key, signal in rules.keys.items()}, watched, run)


def check_usable(log: Log) -> None:
    """A log that no rule can judge must not pass for healthy."""
    keys, reading = log.keys, log.reading
    signals = {signal: key for key in keys if (signal := reading.signal(key))}
    # A learning rate is a setting: it is the same whether or not the run is well.
    measured = signals.keys() - {Signal.LEARNING_RATE}
    if missing_inputs(measured, False) == missing_inputs({}, False) and reading.watched.isdisjoint([*keys, *signals]):
        shown = ", ".join(map(repr, keys[:12])) + (f" and {len(keys) - 12} more" if len(keys) > 12 else "")
        raise LogError(f"has nothing that the rules can judge. Its keys are {shown}; map one with --map KEY=grad_norm")


def analyze(file: str, rules: RuleSet, run: str | None = None) -> Report:
    rules = rules.for_run(run or run_name(Path(file)))
    log = Log(reading_for(rules, run)).read(Path(file))
    check_usable(log)
    report = Report(file, log)
    if absent := sorted(rules.keys.keys() - set(log.keys)):
        log.reading.notes["map"] = f"Mapped, but not in the log: {', '.join(absent)}."

    children: dict[Attempt | None, list[Attempt]] = defaultdict(list)
    for attempt in sorted(log.attempts, key=lambda attempt: -attempt.branch_step):
        children[attempt.parent].append(attempt)
    # What an attempt starts from: the engine's state at its branch step, and where its open incidents were raised.
    starts: dict[Attempt, tuple[dict[str, Any], dict[str, int]]] = {}
    for attempt in log.attempts:
        engine, waiting = Engine(rules), children[attempt]
        raised_in: dict[str, int] = {}
        if attempt.parent:
            state, raised_in = starts.pop(attempt)
            engine.load_state_dict(state)
        for step, values in attempt.steps():
            while waiting and waiting[-1].branch_step < step:
                starts[waiting.pop()] = engine.state_dict(), dict(raised_in)
            for event in engine.feed(Sample(step, values)):
                incident = event.incident
                if event.kind in ("opened", "escalated"):
                    report.alarms.append((attempt.number, incident))
                    raised_in[incident.key] = attempt.number
                # An inherited incident's later course must not overwrite what became of it in its own attempt.
                if raised_in.get(incident.key) == attempt.number:
                    report.incidents[attempt.number, incident.key] = incident
        starts |= {child: (engine.state_dict(), dict(raised_in)) for child in waiting}

        coverage = engine.coverage()
        report.recognised |= coverage.recognised
        known = report.lacking if attempt.parent else coverage.lacking
        report.lacking = {rule: signals for rule, signals in coverage.lacking.items() if rule in known}
    # A file has no heartbeats, so nothing could ever feed this rule.
    report.lacking.pop("stall", None)
    if unfed := sorted({signals[0] for rule, signals in report.lacking.items() if rule.startswith(PREFIX)}):
        log.reading.notes["rules"] = f"Watched by your rules, but not in the log: {', '.join(unfed)}."
    return report


def run_name(path: Path) -> str:
    """What the file's name says, or its folder's where every run's file is named alike."""
    path = path.absolute()
    name = Path(path.name.removesuffix(".gz")).stem if not path.is_dir() else path.name
    generic = ("output", "trainer_state", "logging", "metrics", "log", "train", "files", "logs", "tensorboard")
    for folder in path.parents:
        if name not in generic and "tfevents" not in name and not name.startswith("checkpoint-"):
            break
        name = folder.name or name
    return name

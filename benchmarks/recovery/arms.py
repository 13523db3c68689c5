"""The ways of getting a run to its last step."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

from benchmarks.recovery.cases import Arm
from benchmarks.recovery.practice import Practice
from benchmarks.recovery.scoring import Outcome
from monitor import views
from monitor.api.server import Server
from monitor.collector import Collector
from trainer_agent import Agent
from trainer_agent.errors import SteadyrunError
from trainer_agent.ranks import RankError, Ranks
from trainer_agent.recovery import manifest
from trainer_agent.rl.config import Config
from trainer_agent.rl.errors import WorkerError
from trainer_agent.rl.faults import USUAL_DURATION, Faults
from trainer_agent.rl.loop import Result, StepReport, train
from trainer_agent.rl.restarts import train_with_restarts
from trainer_agent.rl.unguarded import Unguarded

type OnStep = Callable[[StepReport], None]


def run_arm(arm: Arm, config: Config) -> Outcome:
    if arm == "unguarded":
        return _outcome(config, lambda on_step: train(config, agent=_UntilNotFinite(), on_step=on_step))
    if arm == "practice":
        return _practice(config)
    with _without_remedies() if arm == "no-remedy" else nullcontext():
        return _steadyrun(config)


def _outcome(config: Config, run: Callable[[OnStep], Result]) -> Outcome:
    reports: list[StepReport] = []
    try:
        result = run(reports.append)
    except SteadyrunError as error:
        return Outcome(ending="error", steps_run=len(reports), story=[str(error)])
    if result.step < config.steps:
        return Outcome(ending="gave up", steps_run=len(reports))
    return Outcome(ending="finished", steps_run=len(reports), score=result.score, checksum=result.checksum)


class _UntilNotFinite(Unguarded):
    """Weights that hold a NaN keep it, so the rest of such a run need not be computed."""

    def checkpoints(self, folder: Any, **options: Any) -> None:
        self._finite = options["finite"]

    def steps(self, total: int) -> Iterator[int]:
        for step in super().steps(total):
            if not self._finite():
                return
            yield step


def _practice(config: Config) -> Outcome:
    # Enough resumes to outlast any passing fault. Under a permanent one, every resume repeats the first.
    permanent = any(fault.permanent for fault in config.faults)
    practice, faults = Practice(1 if permanent else USUAL_DURATION), Faults(config.faults)

    def run(on_step: OnStep) -> Result:
        def check(report: StepReport) -> None:
            on_step(report)
            practice.check(report)

        while True:
            try:
                return train(config, agent=cast(Agent, practice), on_step=check, faults=faults)
            except WorkerError as error:
                if not practice.may_resume(str(error)):
                    raise

    outcome = _outcome(config, run)
    outcome.restores, outcome.story = practice.resumes, practice.story + outcome.story
    if practice.gave_up and outcome.ending == "finished":  # It tripped on the very last step.
        outcome.ending, outcome.score = "gave up", None
    return outcome


@contextmanager
def _without_remedies() -> Iterator[None]:
    """The same detection and the same choice of checkpoint, but every remedy does nothing."""
    register = Agent.remedies

    def register_idle(agent: Agent, **callbacks: Any) -> None:
        register(agent, **dict.fromkeys(callbacks, lambda *_: None))

    with patch.object(Agent, "remedies", register_idle):
        yield


def _steadyrun(config: Config) -> Outcome:
    token, run_id = secrets.token_hex(), secrets.token_hex(8)
    config.output.mkdir(parents=True, exist_ok=True)
    collector = Collector(token, f"sqlite:///{config.output / 'collector.db'}")
    queries = collector.queries
    at_pause: list[int | None] = []

    def stop_once_paused() -> None:
        # Nobody comes to the rescue: note what a person would find, and end the run.
        while queries.run(run_id).state == "running":
            time.sleep(0.02)
        at_pause.append(_healthy_step(queries.checkpoints(run_id)))
        collector.controls.command(run_id, "stop", views.CommandRequest(), "benchmark")

    def on_pause(paused: bool) -> None:
        if paused:
            threading.Thread(target=stop_once_paused, daemon=True).start()

    with Server(collector) as server:
        options: dict[str, Any] = {"url": server.url, "token": token, "run_id": run_id, "on_pause": on_pause}
        outcome = _outcome(config, lambda on_step: train_with_restarts(config, on_step=on_step, **options))
        incidents, commands = queries.incidents(run_id), queries.commands(run_id)
        outcome.restores = len(queries.run(run_id).attempts) - 1
        if at_pause:
            pause = next(command for command in commands if command.action == "pause")
            outcome.ending, outcome.score, outcome.healthy_step = "paused", None, at_pause[0]
            outcome.cause = next((each.cause for each in incidents if each.id == pause.incident_id), None)
        elif outcome.ending == "error":
            outcome.healthy_step = _healthy_step(queries.checkpoints(run_id))
    outcome.story[:0] = [
        f"attempt {each.attempt}, step {each.step}: {each.severity} {each.rule} ({each.cause}, "
        f"onset {each.onset_step}). {each.outcome}"
        for each in sorted(incidents, key=lambda each: (each.attempt, each.step))
    ]
    return outcome


def _healthy_step(checkpoints: list[views.CheckpointView]) -> int | None:
    healthy = (each for each in checkpoints if each.health == "healthy" and each.on_lineage and each.available)
    newest = max(healthy, key=lambda each: each.step, default=None)
    if newest is None:
        return None
    try:
        manifest.verify(Path(newest.path), Ranks(False))
    except RankError:
        return None
    return newest.step

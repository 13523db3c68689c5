"""Where a guarded NeMo-RL run's steps go: straight to the collector, or through the supervisor that can relaunch it."""

import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from trainer_agent.agent import Agent
from trainer_agent.delivery.tables import fetch
from trainer_agent.describe import describe_config, describe_environment
from trainer_agent.errors import warn
from trainer_agent.integrations.folders import OWN_FOLDER
from trainer_agent.integrations.relay import Relay
from trainer_agent.integrations.watch import Watch
from trainer_agent.link import new_id
from trainer_agent.probe import Observations, Probe
from trainer_agent.protocol import SetupRecord
from trainer_agent.recording import Recorder
from trainer_agent.recovery.ledger import Ledger


class Stopped(Exception):
    """NeMo-RL's loop has no other way out."""


class ToCollector:
    def __init__(self, stack: ExitStack, config: Any, done: int, total: int, options: Mapping[str, Any]) -> None:
        folder = Path(config.checkpointing["checkpoint_dir"])
        settings = {"name": folder.absolute().name, "config": config, "distributed": False, **options}
        if config.checkpointing["enabled"] and "run_id" not in options:
            # The folder names the run, as it does for the supervisor, so that a requeued job continues it.
            settings["run_id"] = stack.enter_context(closing(Ledger(folder / OWN_FOLDER, new_id()))).contents.run_id
        self.probe = stack.enter_context(Agent(**settings))
        self.merge = self.probe.merge
        self._steps = self.probe.steps(total, start=done + 1)

    @property
    def step(self) -> int:
        return self.probe.step

    def begin(self) -> None:
        """Here the agent waits out a pause."""
        next(self._steps, None)
        if self.probe.stopped:
            raise Stopped

    def log_earlier(self, values: Mapping[str, float], step: int) -> None:
        self.probe.log(values, step=step)

    def end_step(self, values: Mapping[str, float]) -> None:
        self.probe.log(values)
        self.begin()


class ToSupervisor:
    def __init__(
        self, relay: Relay, config: Any, done: int, total: int, options: Mapping[str, Any], *, skips: bool
    ) -> None:
        if ignored := options.keys() - {"rules", "forward"}:
            warn(f"under `steadyrun run`, its own options count instead of {', '.join(sorted(ignored))}")
        self.probe, self.step = Probe(), done + 1
        self._relay, self._recorder = relay, Recorder(options.get("forward"))
        self._send = Watch("this run", relay.send)
        self._parts: list[Observations] = []
        self._setup = SetupRecord(
            config=describe_config(config),
            environment=describe_environment(),
            remedies=["skip_data"] if skips else [],
            total_steps=total,
            rule_overrides=dict(options.get("rules") or {}),
        )

    def begin(self) -> None:
        self._send(self._setup.model_dump())

    def merge(self, drained: Iterable[Observations]) -> None:
        self._parts += drained

    def log_earlier(self, values: Mapping[str, float], step: int) -> None:
        self._record(values, step, [])

    def end_step(self, values: Mapping[str, float]) -> None:
        parts, self._parts = [*self._parts, self.probe.drain()], []
        self._record(values, self.step, parts)
        self.step += 1
        self._relay.wait_while_held()

    def _record(self, values: Mapping[str, float], step: int, parts: list[Observations]) -> None:
        logged = fetch([self._recorder.accept(values)])
        self._send(self._recorder.record(step, time.time(), parts, logged))

"""A guarded run that outlives its actors."""

from collections.abc import Callable
from typing import Any

from trainer_agent.errors import warn
from trainer_agent.rl.config import Config
from trainer_agent.rl.errors import WorkerError
from trainer_agent.rl.faults import Faults
from trainer_agent.rl.loop import Result, StepReport, build_agent, prepare, train


def train_with_restarts(
    config: Config, *, on_step: Callable[[StepReport], None] | None = None, **agent_options: Any
) -> Result:
    """When an actor is lost, start all afresh. The new agent continues the run from its healthy checkpoint."""
    prepared, faults = prepare(config), Faults(config.faults)
    restarts = 0
    while True:
        try:
            with build_agent(config, **agent_options) as agent:
                return train(config, agent=agent, on_step=on_step, faults=faults, prepared=prepared)
        except WorkerError as error:
            restarts += 1
            if restarts > config.cluster.restarts:
                raise
            warn(f"{error}\nStarting again ({restarts} of {config.cluster.restarts}).")

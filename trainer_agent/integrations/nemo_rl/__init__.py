"""NeMo-RL. Put its training call inside `with guard(...)`; see docs/nemo-rl.md."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from trainer_agent.errors import warn
from trainer_agent.integrations.nemo_rl.logger import StepLogger
from trainer_agent.integrations.nemo_rl.reporting import Stopped, ToCollector, ToSupervisor
from trainer_agent.integrations.nemo_rl.training import WatchedTrain
from trainer_agent.integrations.relay import SKIP_VARIABLE, Relay

__all__ = ["guard"]


@contextmanager
def guard(policy: Any, dataloader: Any, logger: Any, state: Any, config: Any, **options: Any) -> Iterator[None]:
    """Takes five of the things that NeMo-RL's GRPO `setup` returns. Further keywords go to `Agent`."""
    try:
        done, total, loggers = int(state.total_steps), int(config.grpo.max_num_steps), logger.loggers
    except AttributeError as error:
        warn(f"nothing is watched: this is not the NeMo-RL GRPO that was tested ({error}). Use `steadyrun run` alone.")
        yield
        return
    with ExitStack() as stack:
        report: ToCollector | ToSupervisor
        if relay := Relay.from_environment():
            skips = hasattr(dataloader, "load_state_dict")
            if skips:
                _skip(dataloader, int(os.environ.get(SKIP_VARIABLE, 0)))
            report = ToSupervisor(relay, config, done, total, options, skips=skips)
            recovery = "`steadyrun run` rolls it back."
        else:
            report = ToCollector(stack, config, done, total, options)
            recovery = "It can be paused and stopped; to roll it back, start it with `steadyrun run`."
        if (config.data_plane or {}).get("enabled"):
            watched = "NeMo-RL's metrics only, since with data_plane the tokens bypass the driver"
        else:
            stack.enter_context(patch.object(policy, "train", WatchedTrain(policy, report.probe, report.merge, config)))
            watched = "NeMo-RL's metrics, the sampler mismatch and the policy ratio"
        warn(f"watching {watched}. {recovery}")
        loggers.append(ours := StepLogger(report))
        stack.callback(loggers.remove, ours)
        try:
            report.begin()
        except Stopped:
            raise SystemExit from None
        try:
            yield
        except Stopped:
            return


def _skip(dataloader: Any, steps: int) -> None:
    """Move a StatefulDataLoader on, so that its next pass starts there."""
    if not steps:
        return
    batches = iter(dataloader)
    for _ in range(steps):
        if next(batches, None) is None:
            next(batches := iter(dataloader))
    dataloader.load_state_dict(dataloader.state_dict())

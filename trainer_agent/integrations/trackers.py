"""Values for `Agent(forward=...)` that copy each step's signals to an experiment tracker. See docs/trackers.md.

Each looks for its tracker at the first step, on rank 0, so every rank may build one before the tracker is set up.
"""

import os
import re
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from trainer_agent.errors import SteadyrunError
from trainer_agent.protocol import GRAD_NORM_BY_LAYER

PREFIX = "steadyrun/"

type Forward = Callable[[int, Mapping[str, float]], None]


def to_wandb(run: Any = None, *, prefix: str = PREFIX, commit: bool = False) -> Forward:
    """To `run`, or the active one. Charts use `<prefix>step` as their x axis, which may go back.

    W&B drops whatever is logged for a step below its counter. So values join the open row, and the counter is never
    moved past the training step, where it would cost the caller's own `log(step=...)`. A caller who never passes
    `step=` can give each step a row of its own with `commit=True`.
    """
    axis = f"{prefix}step"

    @cache
    def target() -> Any:
        import wandb

        if (found := run or wandb.run) is None:
            raise SteadyrunError("to_wandb() found no W&B run; call wandb.init() before the first step")
        found.define_metric(f"{prefix}*", step_metric=axis)
        return found

    def forward(step: int, values: Mapping[str, float]) -> None:
        row = {prefix + name: value for name, value in values.items()} | {axis: step}
        ahead = not commit and step > target().step
        target().log(row, step=step if ahead else None, commit=commit)

    return forward


def to_tensorboard(writer: Any, *, prefix: str = PREFIX) -> Forward:
    """To a `SummaryWriter`, or to a new event file in the folder that `writer` names."""
    own = isinstance(writer, str | os.PathLike)

    @cache
    def target() -> Any:
        if not own:
            return writer
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(os.path.expanduser(writer))

    def forward(step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            target().add_scalar(prefix + name, value, step)
        if own:
            target().flush()  # Nobody closes it.

    return forward


def to_mlflow(run_id: str | None = None, *, prefix: str = PREFIX) -> Forward:
    """To that run, or the active one, through MLflow's background queue: its plain client waits for the server."""

    @cache
    def target() -> tuple[Any, str]:
        import mlflow

        active = mlflow.active_run()
        if not (found := run_id or (active and active.info.run_id)):
            raise SteadyrunError("to_mlflow() found no MLflow run; call mlflow.start_run() before the first step")
        return mlflow.MlflowClient(), found

    def forward(step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        client, found = target()
        now = int(time.time() * 1000)
        metrics = [Metric(plain_name(prefix + name), value, now, step) for name, value in values.items()]
        # Not `mlflow.log_metrics`, which asks the server about the run even when it is told not to wait.
        client.log_batch(found, metrics, synchronous=False)

    return forward


def plain_name(name: str) -> str:
    """MLflow refuses a whole batch over one name that has an odd character or is not a plain relative path."""
    # Its file store cannot hold both `grad_norm` and names below it.
    name = name.replace(GRAD_NORM_BY_LAYER, "grad_norm_by_layer/")
    return "/".join(part if part.strip(".") else "_" for part in re.sub(r"[^\w\-. /]", "_", name).split("/"))

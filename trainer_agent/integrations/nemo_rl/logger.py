"""One more of NeMo-RL's loggers. It has the methods of `LoggerInterface`, and needs no import of it."""

from collections.abc import Mapping
from typing import Any

from trainer_agent.integrations.nemo_rl.reporting import ToCollector, ToSupervisor
from trainer_agent.integrations.watch import is_number


class StepLogger:
    def __init__(self, report: ToCollector | ToSupervisor) -> None:
        self._report = report
        self._values: dict[str, float] = {}

    def log_metrics(
        self,
        metrics: Mapping[str, Any],
        step: int,
        prefix: str | None = "",
        step_metric: str | None = None,
        step_finished: bool = False,
    ) -> None:
        # The GPU monitor logs from a thread, on a clock of its own.
        if step_metric:
            return
        values = {f"{prefix}/{key}" if prefix else key: float(each) for key, each in metrics.items() if is_number(each)}
        if step < self._report.step:
            self._report.log_earlier(values, step)
            return
        # A step comes in several calls, some of which repeat values.
        self._values |= values
        if step_finished:
            values, self._values = self._values, {}
            self._report.end_step(values)

    def log_hyperparams(self, params: Mapping[str, Any]) -> None:
        """The config is recorded at the start."""

    def log_histogram(self, histogram: list[Any], step: int, name: str) -> None:
        """Only scalars are kept."""

    def log_plot(self, figure: Any, step: int, name: str) -> None:
        """Only scalars are kept."""

"""Steadyrun's signals, to the loggers that `report_to` names."""

import math
from collections.abc import Mapping
from typing import Any

from trainer_agent.errors import warn
from trainer_agent.integrations.trackers import PREFIX, plain_name
from trainer_agent.protocol import Signal

FAMILIES = ("grad_", "policy/", "mismatch/", Signal.MULT_PROB_ERROR, Signal.LOSS, Signal.LEARNING_RATE)
# DVCLive counts each call as a step of its own.
UNSUITED = ("DVCLiveCallback",)


class Relay:
    """Sends only at the Trainer's logging steps, so a slow tracker costs what the user has already allowed for."""

    def __init__(self, trainer: Any, loggers: list[Any]) -> None:
        self._trainer, self._loggers = trainer, loggers
        self._latest: tuple[int, Mapping[str, float]] | None = None
        self._logged_step: int | None = None
        self._norms: list[float] = []
        self._skipped = 0.0

    @classmethod
    def of(cls, trainer: Any) -> "Relay | None":
        def reports(callback: Any) -> bool:
            bases = [each for each in type(callback).__mro__ if each.__module__.startswith("transformers.integrations")]
            return bool(bases) and not any(each.__name__ in UNSUITED for each in bases)

        loggers = list(filter(reports, trainer.callback_handler.callbacks))
        return cls(trainer, loggers) if loggers else None

    def __call__(self, step: int, values: Mapping[str, float]) -> None:
        self._latest = step, values
        self._norms += [values[Signal.GRAD_NORM]] if Signal.GRAD_NORM in values else []
        self._skipped += values.get(Signal.UPDATE_SKIPPED, 0)
        self._send()

    def trainer_logged(self, step: int) -> None:
        self._logged_step = step
        self._send()

    def _send(self) -> None:
        if self._latest is None or self._latest[0] != self._logged_step:
            return
        values = {name: value for name, value in self._latest[1].items() if name.startswith(FAMILIES)}
        if self._norms:
            values["grad_norm_max"] = math.nan if any(map(math.isnan, self._norms)) else max(self._norms)
        values["updates_skipped"] = self._skipped
        self._latest, self._logged_step, self._norms, self._skipped = None, None, [], 0.0
        trainer = self._trainer
        for logger in list(self._loggers):
            logs = {plain_name(PREFIX + name): value for name, value in values.items()}
            try:
                logger.on_log(trainer.args, trainer.state, trainer.control, logs=logs, model=trainer.model)
            except Exception as error:
                self._loggers.remove(logger)
                warn(f"no more signals go to {type(logger).__name__}, which failed ({error!r})")

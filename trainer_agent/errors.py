"""The errors that Steadyrun raises, and its warnings."""

import logging

logger = logging.getLogger("steadyrun")


class SteadyrunError(Exception):
    """The root of Steadyrun's errors."""


class RecoveryError(SteadyrunError):
    """The trainer's state could not be restored, so training must not go on."""


class CollectorError(SteadyrunError):
    """A request failed. `status` is None when no answer came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def warn(message: str) -> None:
    # The prefix is for trainers that configure no logging, where Python prints the bare message.
    logger.warning("steadyrun: %s", message)

"""Errors whose message is all that the user needs."""

from trainer_agent.errors import SteadyrunError


class TrainerError(SteadyrunError):
    pass


class InputError(TrainerError):
    """A config, prompt file, model or reward function that cannot be used."""


class SyncError(TrainerError):
    """The sampler does not hold the weights that were sent to it."""


class WorkerError(TrainerError):
    """A trainer rank or a sampler died or stopped answering."""

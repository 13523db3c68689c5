"""Refusals that the API, the dashboard and the CLI show to a person."""

from trainer_agent.errors import SteadyrunError


class Refused(SteadyrunError):
    status = 400


class Forbidden(Refused):
    status = 403


class NotFound(Refused):
    status = 404


class Conflict(Refused):
    """The request makes sense, but not for the run as it is now."""

    status = 409


class Invalid(Refused):
    status = 422

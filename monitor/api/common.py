"""What the routes share."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import Depends, Path, Request, Response
from pydantic import BaseModel

from monitor.collector import Collector
from monitor.errors import Forbidden
from monitor.views import Problem
from trainer_agent.protocol import NAME_PATTERN

_REFUSALS = {
    400: "The body cannot be read.",
    401: "The token is missing or unknown.",
    403: "The token's role does not allow this, or the request comes from another origin.",
    404: "There is no such run, or it has no such part.",
    409: "The run cannot take this as it is now.",
    413: "The body is too large.",
    415: "The body is neither plain nor gzip.",
    422: "A value is wrong, or past a limit.",
    503: "The database is unavailable. Try again.",
}


async def _collector(request: Request) -> Collector:
    collector: Collector = request.app.state.collector
    return collector


async def _operator(request: Request) -> str:
    principal = request.state.principal
    if not principal.may("operator"):
        raise Forbidden(f"This takes an operator's token, not a {principal.role}'s.")
    return str(principal.name)


RunId = Annotated[str, Path(pattern=NAME_PATTERN)]
TheCollector = Annotated[Collector, Depends(_collector)]
# The name of the operator who asks.
Operator = Annotated[str, Depends(_operator)]


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For OpenAPI: these, and those that any route with a token may give."""
    return {
        status: {"model": Problem, "description": _REFUSALS[status]} for status in sorted({401, 403, 503, *statuses})
    }


def describe_errors(errors: Sequence[Any]) -> str:
    """Validation errors on one line. The input is left out, since it may be huge or not fit JSON."""
    # The place may hold a name that is too long or a nesting that is too deep, and must not crowd out the cause.
    text = "; ".join(f"{_short('.'.join(map(str, error['loc'])))}: {_short(error['msg'])}" for error in errors[:5])
    return text.encode(errors="replace").decode()


def _short(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:200]}…"


def respond(model: BaseModel) -> Response:
    """Pydantic's own JSON is quick, and spells non-finite numbers as the model says."""
    return Response(model.model_dump_json(), media_type="application/json")

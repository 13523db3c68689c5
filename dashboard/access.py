"""Who is asking. A token is looked up at each use, so that revoking it also ends what is already open."""

from contextvars import ContextVar

from monitor.errors import Forbidden
from monitor.tokens import Tokens

request_token: ContextVar[str] = ContextVar("request_token")


def operator_name(tokens: Tokens) -> str:
    principal = tokens.identify(request_token.get())
    if principal is None or not principal.may("operator"):
        raise Forbidden("This takes an operator's token.")
    return principal.name

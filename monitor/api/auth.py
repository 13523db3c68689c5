"""Closed by default: every request but the health check needs a token, the dashboard's included."""

import hashlib
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import urlencode, urlsplit

from sqlalchemy.exc import SQLAlchemyError
from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from monitor.tokens import Principal, Tokens
from monitor.views import Role
from trainer_agent.protocol import INGEST_PATH

logger = logging.getLogger("steadyrun")

COOKIE_DAYS = 30
RECHECK_SECONDS = 1.0
SIGN_IN_PAGE = """<!doctype html><html lang="en"><meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark"><title>Sign in · Steadyrun</title>
<body style="font: 16px system-ui; max-width: 30rem; margin: 15vh auto; padding: 1rem">
<h1>Steadyrun</h1><p>{problem}Open the link that <code>steadyrun serve</code> printed, or paste a token.</p>
<form><input name="token" type="password" aria-label="Token" required autofocus style="font: inherit; width: 65%">
<button style="font: inherit">Sign in</button></form></body></html>"""


class Authentication:
    """Leaves the `Principal` in `scope["state"]["principal"]`, and its token beside it for later checks.

    Reading takes a viewer and sending takes a trainer. Whatever changes a run must ask for an operator itself.
    """

    def __init__(self, app: ASGIApp, tokens: Tokens, public_url: str | None = None) -> None:
        self._app, self._tokens = app, tokens
        self._public = urlsplit(public_url or "")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer: ASGIApp | None = None
        if scope["type"] != "lifespan":
            answer = await self._check(HTTPConnection(scope))
            if answer and scope["type"] == "websocket":
                answer = WebSocketClose(1008)
            elif scope["type"] == "websocket":
                socket = _RevocableSocket(receive, send, partial(self._identify, scope["state"]["token"]))
                receive, send = socket.receive, socket.send
        await (answer or self._app)(scope, receive, send)

    async def _check(self, connection: HTTPConnection) -> Response | None:
        path = connection.scope["path"].removeprefix(self._public.path.rstrip("/"))
        if path == "/healthz":
            return None
        host, origin = connection.headers.get("host", ""), connection.headers.get("origin")
        # A cookie goes to every port of a host, and other people's pages may be served from those.
        if origin and origin.partition("://")[2] not in filter(None, (host, self._public.netloc)):
            return JSONResponse({"detail": "Requests from other origins are refused."}, 403)
        cookie = f"steadyrun_{hashlib.sha256(host.encode()).hexdigest()[:8]}"
        page = connection.scope.get("method") == "GET" and not path.startswith("/api/")
        from_link = connection.query_params.get("token") if page else None
        scheme, _, bearer = connection.headers.get("authorization", "").partition(" ")
        token = (from_link or (bearer if scheme.lower() == "bearer" else connection.cookies.get(cookie, ""))).strip()
        try:
            principal = await self._identify(token)
        except SQLAlchemyError as error:
            logger.error("A token cannot be looked up in the database (%s)", type(error).__name__)
            return JSONResponse({"detail": "The collector cannot read its database."}, 503)
        if principal is None:
            return _unauthorised(connection, page, rejected=bool(token))
        needed: Role = "trainer" if path.startswith(INGEST_PATH) else "viewer"
        if not principal.may(needed):
            return JSONResponse({"detail": f"This takes a {needed}'s token, not a {principal.role}'s."}, 403)
        if from_link:
            return self._sign_in(connection, path, cookie, token)
        connection.state.principal, connection.state.token = principal, token
        return None

    async def _identify(self, token: str) -> Principal | None:
        if not token:
            return None
        return self._tokens.recognise(token) or await run_in_threadpool(self._tokens.identify, token)

    def _sign_in(self, connection: HTTPConnection, path: str, cookie: str, token: str) -> Response:
        """Swap the link's token for a cookie, so that it leaves the address bar."""
        prefix = self._public.path.rstrip("/")
        query = urlencode([item for item in connection.query_params.multi_items() if item[0] != "token"])
        response = RedirectResponse(f"{prefix}/{path.lstrip('/')}{'?' if query else ''}{query}", 303)
        secure = "https" in (self._public.scheme, connection.scope["scheme"])
        response.set_cookie(cookie, token, COOKIE_DAYS * 86400, path=prefix or "/", secure=secure, httponly=True)
        return response


class _RevocableSocket:
    """A websocket outlives its handshake, so its token is checked again for what comes in and, often, what goes out."""

    def __init__(self, receive: Receive, send: Send, identify: Callable[[], Awaitable[Principal | None]]) -> None:
        self._receive, self._send, self._identify = receive, send, identify
        self._checked_at, self._revoked = time.monotonic(), False

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "websocket.receive":
            await self._check()
        return {"type": "websocket.disconnect", "code": 1008} if self._revoked else message

    async def send(self, message: Message) -> None:
        if message["type"] == "websocket.send" and time.monotonic() - self._checked_at > RECHECK_SECONDS:
            await self._check()
        if not self._revoked:
            await self._send(message)

    async def _check(self) -> None:
        if await self._identify():
            self._checked_at = time.monotonic()
        elif not self._revoked:
            self._revoked = True
            await self._send({"type": "websocket.close", "code": 1008})


def _unauthorised(connection: HTTPConnection, page: bool, *, rejected: bool) -> Response:
    headers = {"WWW-Authenticate": "Bearer"}
    if page and "text/html" in connection.headers.get("accept", ""):
        return HTMLResponse(SIGN_IN_PAGE.format(problem="That token is not valid. " if rejected else ""), 401, headers)
    problem = "The collector does not know this token" if rejected else "The collector needs a token"
    return JSONResponse({"detail": f"{problem}; set STEADYRUN_TOKEN or send Authorization: Bearer"}, 401, headers)

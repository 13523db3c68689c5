"""The limit on a request's body, as it is sent and once it is inflated."""

import zlib

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainer_agent.protocol import MAX_BODY_BYTES

_GZIP = 16 + zlib.MAX_WBITS


class BodyLimit:
    """Refuses a large body by its declared length, or else as soon as that much has come. It also inflates gzip."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(
            scope, _Body(Headers(scope=scope), receive).receive if scope["type"] == "http" else receive, send
        )


class _Body:
    def __init__(self, headers: Headers, receive: Receive) -> None:
        self._receive = receive
        self._declared = int(headers.get("content-length", 0))
        self._encoding = headers.get("content-encoding", "").strip().lower()
        self._inflater = zlib.decompressobj(_GZIP) if self._encoding == "gzip" else None
        self._sent = self._inflated = 0

    async def receive(self) -> Message:
        if self._encoding not in ("", "identity", "gzip"):
            problem = f"A request's body may be plain or gzip, not {self._encoding[:40]!r}."
            raise HTTPException(415, problem, {"Accept-Encoding": "gzip"})
        _check(self._declared)
        message = await self._receive()
        self._sent += len(message.get("body", b""))
        _check(self._sent)
        if self._inflater and self._sent and message["type"] == "http.request":
            try:
                body = self._inflater.decompress(message.get("body", b""), MAX_BODY_BYTES - self._inflated + 1)
            except zlib.error as error:
                raise HTTPException(400, f"The body is not valid gzip ({error}).") from None
            self._inflated += len(body)
            _check(self._inflated, " once inflated")
            if self._inflater.unused_data or not (self._inflater.eof or message.get("more_body")):
                raise HTTPException(400, "The body is not one whole gzip stream.")
            return {**message, "body": body}
        return message


def _check(size: int, when: str = "") -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"A request's body may be at most {MAX_BODY_BYTES >> 20} MiB{when}.")

"""The route that Prometheus scrapes, and the timing of requests."""

import time

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from monitor.alerts.metrics import Metrics
from trainer_agent.protocol import INGEST_PATH

router = APIRouter(tags=["collector"])

# Never the path itself, which a caller chooses.
_HANDLERS = {INGEST_PATH: "ingest", "/api/": "api", "/ui": "dashboard", "/metrics": "metrics", "": "other"}


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request) -> Response:
    """Live runs and the collector's own health, in Prometheus's text format. It takes a viewer's token."""
    return Response(request.app.state.metrics.text(), media_type="text/plain; version=0.0.4; charset=utf-8")


class Timing:
    def __init__(self, app: ASGIApp, metrics: Metrics, prefix: str) -> None:
        self._app, self._metrics, self._prefix = app, metrics, prefix
        # Zeros from the start: `increase` cannot see a counter's first value.
        for handler in _HANDLERS.values():
            for status in ("2xx", "4xx", "5xx"):
                metrics.requests.labels(handler, status)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path, started, status = scope["path"].removeprefix(self._prefix), time.perf_counter(), 500
        handler = next(name for start, name in _HANDLERS.items() if path.startswith(start))

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, noting)
        finally:
            self._metrics.requests.labels(handler, f"{status // 100}xx").inc()
            self._metrics.durations.labels(handler).observe(time.perf_counter() - started)

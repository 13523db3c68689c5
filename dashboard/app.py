"""The Dash application, and its place under /ui."""

import gzip
import re
from functools import cache

import plotly
from dash import Dash, _dash_renderer
from fastapi import FastAPI
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import Response
from plotly.offline import get_plotlyjs
from starlette.types import Receive, Scope, Send

from dashboard import callbacks, export, live
from dashboard.access import request_token
from dashboard.pacing import Pacer
from dashboard.shell import INDEX, shell
from monitor.collector import Collector

# What Mantine needs. Dash ships it, but has no public way to choose it.
_dash_renderer._set_react_version("19.2.4")

PAGES = re.compile(r"(compare|runs/[^/]+(/incidents/[^/]+)?)/?")
PLOTLY_SCRIPT = f"plotly-{plotly.__version__}.js"
# Nothing loads from elsewhere, and no other site may frame the rollback button.
POLICY = "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"


def mount_dashboard(app: FastAPI, collector: Collector, prefix: str) -> None:
    """`prefix` is empty, or the path under which a reverse proxy serves the collector."""
    home = f"{prefix}/ui/"
    server = _build(collector, home)

    async def dashboard(scope: Scope, receive: Receive, send: Send) -> None:
        # A mounted Dash has no catch-all route, so deep links are given its front page.
        if PAGES.fullmatch(scope["path"].removeprefix(home)):
            scope = {**scope, "path": home}
        request_token.set(scope["state"]["token"])
        await server(scope, receive, send)

    app.mount("/ui", dashboard)


def _build(collector: Collector, home: str) -> FastAPI:
    server = FastAPI(openapi_url=None)
    server.state.collector, server.state.home, server.state.pacer = collector, home, Pacer()
    server.add_middleware(GZipMiddleware, compresslevel=1)

    @server.get(f"/{PLOTLY_SCRIPT}")
    def plotly_script() -> Response:
        headers = {"Cache-Control": "max-age=31536000, immutable", "Content-Encoding": "gzip"}
        return Response(_plotly_gzipped(), media_type="text/javascript", headers=headers)

    server.include_router(live.router)
    server.include_router(export.router)
    ui = Dash(
        __name__,
        server=server,  # type: ignore[arg-type]
        routes_pathname_prefix="/",
        requests_pathname_prefix=home,
        index_string=INDEX.replace("{home}", home).replace("{plotly}", PLOTLY_SCRIPT),
        title="Steadyrun",
        update_title=None,
        suppress_callback_exceptions=True,
        add_log_handler=False,
        enable_mcp=False,
        shared_storage=None,
    )
    ui.layout = shell(home)
    callbacks.register(ui, collector)
    policy = f"{POLICY}; script-src 'self' {' '.join(ui.csp_hashes())}"

    def restrict(response: Response) -> Response:
        response.headers["Content-Security-Policy"] = policy
        return response

    ui.backend.after_request(restrict)
    return server


@cache
def _plotly_gzipped() -> bytes:
    # The hint has Chromium compile it in the background while Dash starts, and not bit by bit on the main thread.
    return gzip.compress(f"//# allFunctionsCalledOnLoad\n{get_plotlyjs()}".encode(), compresslevel=2)

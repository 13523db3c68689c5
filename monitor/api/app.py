"""The REST API, the metrics and the dashboard, as one application."""

import logging
from importlib.metadata import version
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from sqlalchemy.exc import OperationalError

from dashboard.app import mount_dashboard
from monitor.alerts.metrics import Metrics
from monitor.api import admin, controls, ingest, metrics, runs
from monitor.api.auth import Authentication
from monitor.api.body import BodyLimit
from monitor.api.common import describe_errors, refusals
from monitor.api.proxy import PathPrefix
from monitor.collector import Collector
from monitor.errors import Refused

logger = logging.getLogger("steadyrun")


def create_app(collector: Collector, public_url: str | None = None) -> FastAPI:
    """`public_url` is how browsers reach the collector when it is behind a proxy."""
    prefix = urlsplit(public_url or "").path.rstrip("/")
    app = FastAPIOffline(title="Steadyrun", version=version("steadyrun"), redoc_url=None)
    app.state.collector, app.state.metrics = collector, Metrics(collector, public_url)
    app.add_middleware(BodyLimit)
    app.add_middleware(Authentication, tokens=collector.tokens, public_url=public_url)
    app.add_middleware(metrics.Timing, metrics=app.state.metrics, prefix=prefix)
    app.add_middleware(PathPrefix, prefix=prefix)
    # The middleware does the checking; this only describes it to OpenAPI.
    described = [Depends(HTTPBearer(auto_error=False))]
    for router in (ingest.router, controls.router, admin.router):
        app.include_router(router, dependencies=described, responses=refusals(400, 404, 409, 413, 415, 422))
    app.include_router(runs.router, dependencies=described, responses=refusals(404, 422))
    app.include_router(metrics.router, dependencies=described, responses=refusals())

    @app.exception_handler(Refused)
    def refused(_: Request, error: Refused) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, error.status)

    @app.exception_handler(RequestValidationError)
    def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        first, detail = error.errors()[0], describe_errors(error.errors())
        if isinstance(error.body, bytes):  # as from `curl -d`
            detail = "Send the body as JSON, with Content-Type: application/json."
        elif first["type"] == "json_invalid":
            detail = f"The body is not valid JSON. {first['ctx']['error']}, at character {first['loc'][1]}."
        return JSONResponse({"detail": detail}, 422)

    @app.exception_handler(OperationalError)
    def unavailable(_: Request, error: OperationalError) -> JSONResponse:
        # Only the log has the driver's words, since they may name the database's host and user.
        logger.error("The database failed: %s", str(error.orig).strip().partition("\n")[0])
        return JSONResponse({"detail": "The collector cannot use its database. Its log says why."}, 503)

    @app.get("/healthz", tags=["collector"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    # Starlette's own redirect would name the host and scheme that the proxy used.
    @app.get("/ui", include_in_schema=False)
    @app.get("/", include_in_schema=False)
    async def front_page() -> RedirectResponse:
        return RedirectResponse(f"{prefix}/ui/")

    mount_dashboard(app, collector, prefix)
    return app

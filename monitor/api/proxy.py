"""Living under a path prefix."""

from starlette.types import ASGIApp, Receive, Scope, Send


class PathPrefix:
    """Some proxies strip the prefix and some pass it on, and a scraper may come directly. Mounts need it there."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._prefix and scope["type"] != "lifespan":
            scope["root_path"] = self._prefix
            if scope["path"] == self._prefix:
                scope["path"] += "/"
            elif not scope["path"].startswith(f"{self._prefix}/"):
                scope["path"] = self._prefix + scope["path"]
        await self._app(scope, receive, send)

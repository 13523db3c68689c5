"""The collector's part in showing a page: from a tab's asking until it has the page and the charts in view."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from websockets.sync.client import ClientConnection, connect

from benchmarks.scale.endpoints import typical
from benchmarks.scale.population import Site
from benchmarks.serving import Served

IN_VIEW = 9
PAGES = {
    "All runs": "",
    "The long run": "runs/long",
    "The long run, zoomed": "runs/long?from=4000&to=7000",
    "The long run's ratio heat maps": "runs/long?tab=series&q=ratio",
    "The wide run": "runs/wide",
    "The wide run's series": "runs/wide?tab=series",
    "The troubled run": "runs/troubled",
    "Its incidents": "runs/troubled?tab=incidents",
    "Its checkpoints": "runs/troubled?tab=checkpoints",
    "Its audit trail": "runs/troubled?tab=audit",
    "Its config": "runs/troubled?tab=config",
    "One incident": "runs/troubled/incidents/{incident}",
    "The three runs compared": "compare?runs=long,wide,troubled",
}


@contextmanager
def open_tab(served: Served, path: str) -> Iterator[ClientConnection]:
    """Like a browser, it learns from the page which charts there are, and asks for those at the top."""
    url, headers = f"ws{served.url.removeprefix('http')}/ui/live", {"Authorization": f"Bearer {served.token}"}
    with connect(url, additional_headers=headers, proxy=None, max_size=None, max_queue=None) as socket:
        wish = {"url": f"/ui/{path}", "turn": 1, "charts": []}
        socket.send(json.dumps(wish))
        while "slots" not in (message := json.loads(socket.recv(300))):
            pass
        if message["title"] == "Not found":
            raise RuntimeError(f"there is no page {path}")
        charts = re.findall(r'"data-chart": "([^"]+)"', json.dumps(message))[:IN_VIEW]
        socket.send(json.dumps(wish | {"charts": charts}))
        waiting = set(charts)
        while waiting:
            waiting.discard(json.loads(socket.recv(300)).get("key"))
        yield socket


def look(served: Served, path: str) -> None:
    with open_tab(served, path):
        pass


def measure(site: Site) -> Iterator[tuple[str, float, str]]:
    for name, path in PAGES.items():
        yield name, typical(partial(look, site.served, path.format(incident=site.incident))), "s"

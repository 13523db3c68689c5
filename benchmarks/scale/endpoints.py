"""The REST API, the CSV downloads and Prometheus's scrape."""

import statistics
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from benchmarks.scale.population import Site, Trainer
from benchmarks.timing import seconds

RUNS = "/api/v1/runs"
READS = [
    "",
    "?search=run-4&limit=1000",
    "/long",
    "/wide",
    "/troubled",
    "/troubled/incidents",
    "/troubled/commands",
    "/troubled/events",
    "/long/checkpoints",
    "/long/checkpoints?deleted=false",
    "/long/series?name=loss",
    "/long/series?name=loss&points=1000",
    "/wide/series?name=loss&points=1000",
    "/troubled/series?name=loss&points=1000",
    "/long/histograms",
    "/long/details",
]
OTHER_READS = ["/ui/runs/long/series.csv?name=loss", "/ui/runs/troubled/audit.csv", "/metrics"]


def typical(action: Callable[[], object]) -> float:
    """The median of five tries, or of fewer once they have taken two seconds."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 2:
        times.append(seconds(action))
    return statistics.median(times)


def measure(site: Site) -> Iterator[tuple[str, float, str]]:
    def ask(method: str, path: str, body: Any = None) -> Any:
        return site.served.http.request(method, path, json=body).raise_for_status()

    for path in [*(RUNS + each for each in READS), *OTHER_READS]:
        yield f"`GET {path.removeprefix('/api/v1')}`", typical(partial(ask, "GET", path)), "s"
    yield "`GET /ui/runs/long/series.csv`", seconds(partial(ask, "GET", "/ui/runs/long/series.csv")), "s"
    for name in ("long", "wide", "troubled"):
        yield f"`POST /ingest`, a step of the {name} run", typical(partial(site.trainers[name].train, 1)), "s"

    troubled, path = site.trainers["troubled"], f"{RUNS}/troubled"
    kept = ask("POST", f"{path}/rollback/plan").json()["checkpoint"]["id"]
    changes = {
        "POST …/rollback/plan": ("POST", f"{path}/rollback/plan"),
        "PUT …/pin": ("PUT", f"{path}/checkpoints/{kept}/pin"),
        "DELETE …/pin": ("DELETE", f"{path}/checkpoints/{kept}/pin"),
        "POST …/acknowledge": ("POST", f"{path}/incidents/{site.incident}/acknowledge"),
        "POST …/silences": ("POST", f"{path}/silences", {"seconds": 0}),
    }
    for name, request in changes.items():
        yield f"`{name}`, troubled run", typical(partial(ask, *request)), "s"
    for action in ("pause", "resume", "rollback"):
        yield f"`POST …/{action}`, troubled run", seconds(partial(ask, "POST", f"{path}/{action}")), "s"
        obeying = seconds(troubled.obey)
    yield "`POST /ingest`, the start of that rollback's attempt", obeying, "s"
    troubled.train(40, at_once=10)
    yield "`POST /webhooks/pause`", seconds(partial(ask, "POST", "/api/v1/webhooks/pause", _alert(troubled))), "s"
    troubled.obey()
    ask("POST", f"{path}/resume")
    troubled.obey()


def measure_deleting(site: Site) -> Iterator[tuple[str, float, str]]:
    http = site.served.http
    yield "`POST /runs/long/stop`", seconds(lambda: http.post(f"{RUNS}/long/stop").raise_for_status()), "s"
    site.trainers["long"].obey()
    yield "`DELETE /runs/long`", seconds(lambda: http.delete(f"{RUNS}/long").raise_for_status()), "s"


def _alert(trainer: Trainer) -> dict[str, Any]:
    labels = {"run_id": trainer.run_id}
    return {"alerts": [{"status": "firing", "labels": labels, "startsAt": datetime.now(UTC).isoformat()}]}

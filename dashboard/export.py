"""CSV downloads."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain, count, islice, takewhile
from typing import Annotated

import numpy as np
from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import StreamingResponse

from monitor import views
from monitor.api.common import RunId
from monitor.errors import NotFound
from monitor.queries import Queries
from trainer_agent.protocol import MAX_STEP, Step

router = APIRouter(prefix="/runs/{run_id}")
EVENTS_PER_READ = 1000
# Ingest waits while a chunk is compressed.
POINTS_PER_CHUNK = 5000


@router.get("/series.csv")
def series_csv(
    request: Request,
    run_id: RunId,
    name: Annotated[list[str] | None, Query()] = None,
    start: Step = 0,
    end: Step = MAX_STEP,
    attempt: Step | None = None,
) -> StreamingResponse:
    """Every point, one a row. `update` numbers the values within a step."""
    queries: Queries = request.app.state.collector.queries
    run = _find(queries, run_id, attempt)

    def lines(series_name: str) -> Iterator[str]:
        series = queries.series(run_id, [series_name], None, start, end, attempt)[series_name]
        cell, steps = _csv([[as_text(series_name)]]).removesuffix("\r\n"), np.array(series.steps)
        updates = (np.arange(len(steps)) - steps.searchsorted(steps)).tolist()
        points = zip(series.steps, updates, series.values, strict=True)
        # Numbers need no quoting, and the csv module takes three times as long over them.
        while part := list(islice(points, POINTS_PER_CHUNK)):
            yield "".join([f"{cell},{step},{update},{value!r}\r\n" for step, update, value in part])

    names = [each for each in run.series if not name or each in name]
    return _download(f"{run.id}-series.csv", ["series", "step", "update", "value"], chain(*map(lines, names)))


@router.get("/audit.csv")
def audit_csv(request: Request, run_id: RunId) -> StreamingResponse:
    queries: Queries = request.app.state.collector.queries
    run = _find(queries, run_id)
    pages = takewhile(bool, (queries.events(run_id, EVENTS_PER_READ, offset) for offset in count(0, EVENTS_PER_READ)))
    # By id, since an event that arrives meanwhile shifts the pages.
    events = {each.id: each for each in chain.from_iterable(pages)}
    rows = [
        (_iso(each.time), each.step, each.kind, as_text(each.actor or ""), as_text(each.message))
        for _, each in sorted(events.items())
    ]
    return _download(f"{run.id}-audit.csv", ["time", "step", "kind", "actor", "message"], [_csv(rows)])


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _iso(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds")


def _find(queries: Queries, run_id: str, attempt: int | None = None) -> views.RunDetail:
    try:
        queries.series(run_id, [], attempt=attempt)
        return queries.outline(run_id)
    except NotFound as error:
        raise HTTPException(404, str(error)) from error


def _csv(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    # Quoted throughout, so that a semicolon in a name starts no cell where it is the separator.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue()


def _download(filename: str, header: list[str], chunks: Iterable[str]) -> StreamingResponse:
    disposition = {"Content-Disposition": f'attachment; filename="{filename}"'}
    return StreamingResponse(chain([_csv([header])], chunks), media_type="text/csv", headers=disposition)

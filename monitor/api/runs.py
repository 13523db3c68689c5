"""The routes that read runs."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Response

from monitor import views
from monitor.api.common import RunId, TheCollector, respond
from trainer_agent.protocol import HISTOGRAM_EDGES, MAX_STEP, WORST_SEQUENCES, Name, Step

router = APIRouter(prefix="/api/v1/runs", tags=["runs"])

Limit = Annotated[int, Query(ge=1, le=1000)]


async def _range(
    start: Annotated[Step, Query(description="The first step.")] = 0,
    end: Annotated[Step, Query(description="The last step.")] = MAX_STEP,
    attempt: Annotated[Step | None, Query(description="Follow this attempt's lineage, not the current one.")] = None,
) -> dict[str, Any]:
    """Async, which spares each chart a trip through the thread pool."""
    return {"start": start, "end": end, "attempt": attempt}


Range = Annotated[dict[str, Any], Depends(_range)]


@router.get("", response_model=views.RunList)
def list_runs(collector: TheCollector, search: str = "", limit: Limit = 100, offset: Step = 0) -> Response:
    """Most urgent first. `next_offset` leads to the next page."""
    return respond(collector.queries.runs(search, limit, offset))


@router.get("/{run_id}", response_model=views.RunDetail)
def get_run(run_id: RunId, collector: TheCollector) -> Response:
    return respond(collector.queries.run(run_id))


@router.get("/{run_id}/incidents", response_model=views.IncidentList)
def list_incidents(run_id: RunId, collector: TheCollector) -> Response:
    return respond(views.IncidentList(incidents=collector.queries.incidents(run_id)))


@router.get("/{run_id}/checkpoints", response_model=views.CheckpointList)
def list_checkpoints(run_id: RunId, collector: TheCollector, deleted: bool = True) -> Response:
    return respond(views.CheckpointList(checkpoints=collector.queries.checkpoints(run_id, deleted=deleted)))


@router.get("/{run_id}/commands", response_model=views.CommandList)
def list_commands(run_id: RunId, collector: TheCollector) -> Response:
    return respond(views.CommandList(commands=collector.queries.commands(run_id)))


@router.get("/{run_id}/events", response_model=views.EventList)
def list_events(run_id: RunId, collector: TheCollector, limit: Limit = 200, offset: Step = 0) -> Response:
    """The audit trail, newest first."""
    return respond(views.EventList(events=collector.queries.events(run_id, limit, offset)))


@router.get("/{run_id}/series", response_model=views.SeriesView)
def get_series(
    run_id: RunId, collector: TheCollector, name: Name, span: Range, points: Annotated[Step | None, Query(ge=1)] = None
) -> Response:
    """A series under the name it was logged with: whole, or thinned to `points` with every spike kept."""
    return respond(collector.queries.series(run_id, [name], points, **span)[name])


@router.get("/{run_id}/histograms", response_model=views.HistogramList)
def get_histograms(
    run_id: RunId,
    collector: TheCollector,
    span: Range,
    name: Name | None = None,
    points: Annotated[int, Query(ge=1, le=5000)] = 200,
) -> Response:
    """Every histogram, or the named one. Neighbouring steps are added up to give at most `points`."""
    found = collector.queries.histograms(run_id, [name] if name else None, points, **span)
    return respond(views.HistogramList(edges=HISTOGRAM_EDGES, histograms=found))


@router.get("/{run_id}/details", response_model=views.DetailList)
def get_details(
    run_id: RunId, collector: TheCollector, span: Range, name: Name = WORST_SEQUENCES, limit: Limit = 10
) -> Response:
    """The last few in the range."""
    return respond(views.DetailList(details=collector.queries.details(run_id, name, limit=limit, **span)))

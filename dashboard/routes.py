"""From an address to its page."""

from dash import html

from dashboard.page import Page, Visit
from dashboard.pages import compare, fleet, incident, run
from dashboard.parts import empty
from monitor.errors import NotFound


def render(visit: Visit) -> Page:
    try:
        match visit.address.path.split("/"):
            case [""]:
                return fleet.page(visit)
            case ["compare"]:
                return compare.page(visit)
            case ["runs", run_id]:
                return run.page(visit, run_id)
            case ["runs", run_id, "incidents", incident_id]:
                return incident.page(visit, run_id, incident_id)
        raise NotFound("There is no such page.")
    except NotFound as error:
        back = html.A("See all runs", href=visit.address.to())
        return Page("Not found", {"body": empty("Not found", html.P(str(error)), back)})


def revision(visit: Visit) -> object:
    """Cheap, and different whenever the page would be."""
    match visit.address.path.split("/"):
        case ["runs", run_id, *_]:
            return _run_revision(visit, run_id)
        case ["compare"]:
            return [_run_revision(visit, run_id) for run_id, _ in compare.chosen(visit.address)]
    return fleet.revision(visit)


def _run_revision(visit: Visit, run_id: str) -> object:
    try:
        return visit.queries.revision(run_id)
    except NotFound:
        return None

"""Routes for running a deployment: alerts that act, and deleting runs. All take an operator's token."""

from fastapi import APIRouter

from monitor.alerts import webhooks
from monitor.api.common import Operator, RunId, TheCollector
from monitor.store.removal import delete_run

router = APIRouter(prefix="/api/v1", tags=["controls"])


@router.post("/webhooks/{action}")
def webhook(
    action: webhooks.Action, body: webhooks.Alerts, collector: TheCollector, actor: Operator
) -> webhooks.Outcomes:
    """Pause or roll back the runs that Alertmanager's or Grafana's alerts name. One firing acts at most once."""
    return webhooks.Outcomes(outcomes=[webhooks.act(collector, action, alert, actor) for alert in body.alerts])


@router.delete("/runs/{run_id}")
def delete(run_id: RunId, collector: TheCollector, actor: Operator, lost: bool = False) -> dict[str, str]:
    """Forget a run that has ended or, with `lost`, one that is no longer heard from. Its checkpoint folders stay."""
    delete_run(collector.database, run_id, actor, lost=lost)
    return {"deleted": run_id}

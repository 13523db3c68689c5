"""The routes that change runs. All take an operator's token."""

from typing import Annotated

from fastapi import APIRouter, Body

from monitor import views
from monitor.api.common import Operator, RunId, TheCollector
from trainer_agent.protocol import Id

router = APIRouter(prefix="/api/v1/runs/{run_id}", tags=["controls"])

Command = Annotated[views.CommandRequest, Body(default_factory=views.CommandRequest)]
Rollback = Annotated[views.RollbackRequest, Body(default_factory=views.RollbackRequest)]


@router.post("/pause")
def pause(run_id: RunId, collector: TheCollector, actor: Operator, request: Command) -> views.CommandView:
    """Hold the run at its next step boundary."""
    return collector.controls.command(run_id, "pause", request, actor)


@router.post("/resume")
def resume(run_id: RunId, collector: TheCollector, actor: Operator, request: Command) -> views.CommandView:
    return collector.controls.command(run_id, "resume", request, actor)


@router.post("/stop")
def stop(run_id: RunId, collector: TheCollector, actor: Operator, request: Command) -> views.CommandView:
    """Save a checkpoint and end the trainer's loop."""
    return collector.controls.command(run_id, "stop", request, actor)


@router.post("/rollback")
def rollback(run_id: RunId, collector: TheCollector, actor: Operator, request: Rollback) -> views.CommandView:
    """Restore a checkpoint and go on from it, even if the run is paused."""
    return collector.controls.command(run_id, "rollback", request, actor)


@router.post("/rollback/plan")
def plan_rollback(run_id: RunId, collector: TheCollector, actor: Operator, request: Rollback) -> views.RollbackPlan:
    """What the same request to `/rollback` would do."""
    return collector.controls.plan_rollback(run_id, request)


@router.put("/checkpoints/{checkpoint_id}/pin")
def pin(run_id: RunId, checkpoint_id: Id, collector: TheCollector, actor: Operator) -> views.CheckpointView:
    """Keep the checkpoint from retention."""
    return collector.controls.pin(run_id, checkpoint_id, True, actor)


@router.delete("/checkpoints/{checkpoint_id}/pin")
def unpin(run_id: RunId, checkpoint_id: Id, collector: TheCollector, actor: Operator) -> views.CheckpointView:
    return collector.controls.pin(run_id, checkpoint_id, False, actor)


@router.post("/incidents/{incident_id}/acknowledge")
def acknowledge(
    run_id: RunId, incident_id: int, collector: TheCollector, actor: Operator, dismiss: bool = False
) -> views.IncidentView:
    """Say that someone is on it. With `dismiss` it is a false alarm, which neither acts nor taints checkpoints."""
    return collector.controls.acknowledge(run_id, incident_id, actor, dismiss=dismiss)


@router.post("/silences")
def silence(run_id: RunId, collector: TheCollector, actor: Operator, request: views.SilenceRequest) -> dict[str, float]:
    """For a while, a rule's incidents neither act nor notify. Returns when each silence ends."""
    return collector.controls.silence(run_id, request, actor)

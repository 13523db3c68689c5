"""Acting on a run's present: confirming rollbacks, and putting critical incidents to the policy."""

from sqlalchemy.orm import Session

from monitor.commands import POLICY, finish, issue
from monitor.control import policy
from monitor.control.confirmation import sampler_agrees
from monitor.control.health import PROBATION_STEPS
from monitor.situation import NORMAL_STEPS, Situation
from monitor.store.runs import OPEN_COMMAND, lineage
from monitor.store.tables import Attempt, Command, Incident, Run
from trainer_agent.protocol import Signal


def confirm_rollback(db: Session, run: Run, attempt: Attempt) -> None:
    """Judge the rollback that began the run's current attempt."""
    command = db.get(Command, attempt.command_id)
    if command is None or command.state not in OPEN_COMMAND:
        return
    situation = Situation(db, run)
    branch, gap = attempt.branch_step, Signal.MISMATCH_ABS_MEAN
    original = lineage(situation.attempts, attempt.parent_id)
    before = situation.values(original, gap, branch - NORMAL_STEPS, branch + PROBATION_STEPS)
    after = situation.values(situation.line, gap, branch + 1, attempt.step)
    agrees = sampler_agrees(before, after, attempt.step - branch)
    if agrees:
        proof = " and the sampler agrees with the restored weights" if before and after else ""
        finish(db, run, command, "done", f"Steps flow again{proof}.")
    elif agrees is False:
        detail = (
            f"The sampler disagrees with the restored weights: a gap of {min(after):.3g}, against {max(before):.3g}."
        )
        finish(db, run, command, "failed", detail)
        if run.on_critical != "alert" and run.state == "running":
            issue(situation, "pause", POLICY, detail, incident_id=command.incident_id, cause=command.cause)


def respond(situation: Situation) -> None:
    """A person's pause stands, and one command is carried out before the next is chosen."""
    for incident in situation.open_incidents:
        busy = situation.run.state != "running" or any(not each.applied for each in situation.open_commands)
        if incident.severity == "critical" and not (busy or incident.handled or situation.silenced(incident)):
            _respond_to(situation, incident)


def _respond_to(situation: Situation, incident: Incident) -> None:
    run, target = situation.run, situation.target()
    mode = incident.body.get("action") or run.on_critical
    rates = situation.rates(target) if target else policy.Rates()
    decision = policy.decide(mode, run, incident, target, situation.commands, rates)
    incident.handled = True
    incident.outcome = f"Pausing. {decision.reason}" if decision.action == "pause" else decision.reason
    run.revision += 1
    fields = {"incident_id": incident.id, "cause": incident.cause}
    title = incident.title.rstrip(".")
    if decision.action == "pause":
        issue(situation, "pause", POLICY, f"{title}. {decision.reason}", **fields)
    elif decision.action == "rollback" and target:
        plan = {"checkpoint_id": target.id, "to_step": target.step, "remedies": decision.remedies.model_dump()}
        issue(situation, "rollback", POLICY, f"{title}.", **fields, **plan)

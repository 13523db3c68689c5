"""What each kind of record, other than a step, does to the store."""

from sqlalchemy.orm import Session

from monitor.commands import fail_open_commands, finish, issue
from monitor.situation import Situation
from monitor.store.runs import ENDED, OPEN_COMMAND, add_event, commands_of
from monitor.store.tables import Attempt, Checkpoint, Command, Incident, Level, Run
from trainer_agent import protocol

_SETUP = {"on_critical", "max_rollbacks", "steerable", "restorable", "remedies", "total_steps", "rule_overrides"}


def apply(db: Session, run: Run, attempt: Attempt, record: protocol.Record) -> None:
    current = attempt.id == run.attempt_id
    run.revision += 1
    match record:
        case protocol.SetupRecord():
            attempt.config, attempt.environment = record.config, record.environment
            for name in _SETUP if current else ():
                setattr(run, name, getattr(record, name))
        case protocol.CheckpointRecord():
            _add_checkpoint(db, run, attempt, record)
        case protocol.CheckpointGoneRecord():
            checkpoint = db.get(Checkpoint, (run.id, record.id))
            if checkpoint and not checkpoint.gone:
                checkpoint.gone, checkpoint.keep, checkpoint.kept_because = record.reason, False, ""
        case protocol.CommandRecord(local=protocol.LocalCommand() as local):
            # The suffix keeps a trainer's token from passing for an operator's.
            command = issue(Situation(db, run), local.action, f"{local.actor} (local)", local.reason)
            command.attempt_id, command.from_step = attempt.id, local.step
            finish(db, run, command, "done", record.detail)
        case protocol.CommandRecord():
            _settle_command(db, run, record)
        case protocol.StateRecord() if current:
            _set_state(db, run, record)
        case protocol.NoticeRecord():
            level: Level | None = "warning" if record.kind == "checkpoint" else None
            add_event(db, run, record.kind, record.message, step=record.step, level=level)


def _add_checkpoint(db: Session, run: Run, attempt: Attempt, record: protocol.CheckpointRecord) -> None:
    if db.get(Checkpoint, (run.id, record.id)):
        return
    fields = record.model_dump(exclude={"type"})
    if db.get(Attempt, record.attempt_id) is None:
        # This collector never saw the steps around it and cannot judge it, unless the run now starts from it.
        if record.id != attempt.checkpoint_id:
            return
        fields["attempt_id"] = attempt.id
    db.add(Checkpoint(run_id=run.id, **fields))


def _settle_command(db: Session, run: Run, record: protocol.CommandRecord) -> None:
    command = db.get(Command, record.id)
    if command is None or command.run_id != run.id or command.state not in OPEN_COMMAND:
        return
    if record.outcome == "failed":
        finish(db, run, command, "failed", record.detail)
        # Nothing has changed, so the policy decides again, this time without that checkpoint.
        if command.action == "rollback" and command.incident_id and (incident := db.get(Incident, command.incident_id)):
            incident.handled = False
    elif command.action == "rollback":
        command.applied, command.detail = True, "Restored. Waiting for sound steps."
    else:
        finish(db, run, command, "done")


def _set_state(db: Session, run: Run, record: protocol.StateRecord) -> None:
    run.state, run.state_detail = record.state, record.detail
    message = f"{record.state.capitalize()}. {record.detail}".strip()
    add_event(db, run, "state", message, level="failure" if record.state == "failed" else None)
    if record.state in ENDED:
        run.phase = None
        for command in commands_of(db, run.id):
            if command.applied and command.state in OPEN_COMMAND and record.state != "failed":
                finish(db, run, command, "done", "Restored. The run then ended.")
        fail_open_commands(db, run, "The run ended first.")

"""The commands that talk to a running collector."""

import json
import sys
import time
from typing import Annotated, Any
from urllib.parse import quote, urlencode

import typer

from trainer_agent.delivery.client import Client
from trainer_agent.delivery.upload import upload_left_behind
from trainer_agent.errors import CollectorError, SteadyrunError
from trainer_agent.protocol import Remedies
from trainer_agent.recovery.pauses import LocalAction, paused_runs

RUNS = "/api/v1/runs"

Url = Annotated[str | None, typer.Option(help="The collector. By default STEADYRUN_URL, else this machine.")]
Run = Annotated[str, typer.Argument(help="A run's id, or its name if only one unfinished run has it.")]
Reason = Annotated[str, typer.Option(help="For the audit trail.")]
Wait = Annotated[float, typer.Option(min=0, help="Seconds to wait for the outcome. The command stands either way.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def runs(
    search: Annotated[str, typer.Argument(help="Part of a name.")] = "", url: Url = None, as_json: Json = False
) -> None:
    """List runs, most urgent first."""
    found = _list_runs(_client(url), search)
    if as_json:
        print(json.dumps({"runs": found}))
    elif found:
        _table(found, "id", "name", "state", "step", "headline")
    else:
        print("No runs.")


def checkpoints(run: Run, url: Url = None, as_json: Json = False) -> None:
    """List a run's checkpoints and their health."""
    client = _client(url)
    answer = client.request("GET", f"{_path(client, run)}/checkpoints?deleted=false")
    if as_json:
        print(json.dumps(answer))
    else:
        _table(answer["checkpoints"], "id", "attempt", "step", "health", "kept_because")


def pause(run: Run, reason: Reason = "", wait: Wait = 5, url: Url = None) -> None:
    """Hold a run at its next step boundary."""
    _command(url, run, "pause", {"reason": reason}, wait)


def resume(run: Run, reason: Reason = "", wait: Wait = 5, url: Url = None) -> None:
    """Let a paused run go on. On its own machine, this works while the collector is away."""
    _end_pause(url, run, "resume", reason, wait)


def stop(run: Run, reason: Reason = "", wait: Wait = 5, url: Url = None) -> None:
    """Save a checkpoint and end a run's loop. For a paused run, on its own machine, this needs no collector."""
    _end_pause(url, run, "stop", reason, wait)


def rollback(
    run: Run,
    checkpoint: Annotated[str | None, typer.Option(help="An id. By default, the last healthy one.")] = None,
    remedy: Annotated[
        list[str] | None,
        typer.Option(
            help="resync, skip_data, reseed, scale_lr, cap_lr or none; repeatable. By default the cause picks."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Allow a tainted checkpoint.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")] = False,
    reason: Reason = "",
    wait: Wait = 5,
    url: Url = None,
) -> None:
    """Restore a checkpoint and go on from it."""
    remedies = [name.replace("-", "_") for name in remedy if name != "none"] if remedy else None
    body = {"checkpoint_id": checkpoint, "remedies": remedies, "force": force, "reason": reason}
    if not dry_run:
        _command(url, run, "rollback", body, wait)
        return
    client = _client(url)
    plan = client.request("POST", f"{_path(client, run)}/rollback/plan", body)
    target, changes = plan["checkpoint"], Remedies(**plan["remedies"]).describe()
    print(f"Would go back {plan['steps_lost']} steps to {target['id']} ({target['health']}): {changes}.")


def upload(
    url: Url = None,
    everything: Annotated[bool, typer.Option("--all", help="Also what was meant for another URL.")] = False,
) -> None:
    """Deliver what trainers on this account left on disk while the collector was away."""
    client = _client(url)
    run_ids = upload_left_behind(client, any_url=everything)
    print(f"Delivered {', '.join(run_ids)}." if run_ids else f"Nothing waits for {client.url}.")


COMMANDS = (runs, checkpoints, pause, resume, rollback, stop, upload)


def _client(url: str | None) -> Client:
    try:
        return Client(url)
    except ValueError as error:
        raise SteadyrunError(str(error)) from error


def _list_runs(client: Client, search: str) -> list[dict[str, Any]]:
    found, offset = [], 0
    while offset is not None:
        page = client.request("GET", f"{RUNS}?{urlencode({'search': search, 'limit': 1000, 'offset': offset})}")
        found += page["runs"]
        offset = page["next_offset"]
    return found


def _path(client: Client, run: str) -> str:
    """Names are not unique, and a command must never reach the wrong run."""
    found = _list_runs(client, run)
    named = [each for each in found if each["name"] == run]
    unfinished = [each for each in named if each["state"] not in ("finished", "stopped", "failed")]
    matches = [each for each in found if each["id"] == run] or unfinished or named
    if not matches:
        raise SteadyrunError(f"there is no run with the id or name {run!r}; `steadyrun runs` lists them")
    if len(matches) > 1:
        raise SteadyrunError(f"several runs are named {run!r}; give an id: {', '.join(each['id'] for each in matches)}")
    return f"{RUNS}/{quote(matches[0]['id'])}"


def _command(url: str | None, run: str, action: str, body: dict[str, Any], wait: float) -> None:
    client = _client(url)
    path = _path(client, run)
    command = client.request("POST", f"{path}/{action}", body)
    deadline = time.monotonic() + wait
    while command["state"] in ("pending", "delivered") and time.monotonic() < deadline:
        time.sleep(0.1)
        commands = client.request("GET", f"{path}/commands")["commands"]
        command = next(each for each in commands if each["id"] == command["id"])
    if action == "rollback":
        action = f"rollback to step {command['to_step']} ({Remedies(**command['remedies']).describe()})"
    waiting = "The trainer acts at its next step boundary." if command["finished_at"] is None else ""
    print(f"{action}: {command['state']}. {command['detail'] or waiting}".strip())
    if command["state"] == "failed":
        sys.exit(1)


def _end_pause(url: str | None, run: str, action: LocalAction, reason: str, wait: float) -> None:
    try:
        _command(url, run, action, {"reason": reason}, wait)
    except CollectorError as error:
        # A refusal stands. A 5xx is a collector without its database, or a proxy without its collector.
        if error.status is not None and error.status < 500:
            raise
        _ask_trainer(run, action, reason, wait, error)


def _ask_trainer(run: str, action: LocalAction, reason: str, wait: float, outage: CollectorError) -> None:
    found = list(paused_runs())
    matches = [each for each in found if each.id == run] or [each for each in found if each.name == run]
    if not matches:
        raise SteadyrunError(f"{outage}, and no run {run!r} of this account is paused on this machine") from outage
    if len(ids := sorted({each.id for each in matches})) > 1:
        raise SteadyrunError(f"several runs are named {run!r}; give an id: {', '.join(ids)}")
    if len(matches) > 1:
        folders = " or ".join(str(each.folder) for each in matches)
        raise SteadyrunError(f"several trainers of run {ids[0]} are paused; make a file named {action} in {folders}")
    matches[0].ask(action, reason)
    deadline = time.monotonic() + wait
    while not matches[0].ended and time.monotonic() < deadline:
        time.sleep(0.05)
    state = "done" if matches[0].ended else "pending"
    print(f"{action}: {state}. The collector is away, so the trainer was asked directly and will tell it later.")


def _table(rows: list[dict[str, Any]], *columns: str) -> None:
    cells = [
        [name.upper().replace("_", " ") for name in columns],
        *([str(row[name]) for name in columns] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())

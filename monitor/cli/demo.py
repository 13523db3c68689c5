"""`steadyrun demo`."""

import json
import secrets
import signal
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainer_agent.errors import SteadyrunError
from trainer_agent.protocol import DEFAULT_PORT

if TYPE_CHECKING:
    from monitor.api.server import Server
    from monitor.collector import Collector

STORIES = {
    "stale-sampler": "weight syncs stop reaching the sampler, though they report success",
    "lr-spike": "a scheduler bug multiplies the learning rate",
    "nan-gradient": "one update's gradient is NaN",
}


def demo(
    fault: Annotated[str, typer.Option(help=f"{', '.join(STORIES)} or none.")] = "stale-sampler",
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    steps: Annotated[int, typer.Option(min=70, max=10_000, help="The length of each run.")] = 200,
    as_json: Annotated[
        bool, typer.Option("--json", help="Run to the end, and print the result as a last line.")
    ] = False,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help=f"By default {DEFAULT_PORT}, if free.")] = None,
) -> None:
    """Train a tiny policy by RL, break it, and watch it be rescued."""
    if fault not in (*STORIES, "none"):
        raise typer.BadParameter(f"choose from {', '.join(STORIES)} and none", param_hint="--fault")
    for needed in ("torch", "transformers"):
        if find_spec(needed) is None:
            raise ModuleNotFoundError(name=needed)
    from rich.console import Console

    from monitor.collector import Collector
    from monitor.demo.arms import Plan, run_both
    from monitor.demo.display import Display
    from trainer_agent.home import ensure_token
    from trainer_agent.rl.presets import FAULT_STEP

    token, run_id = ensure_token(), secrets.token_hex(6)
    collector = Collector(token)
    console = Console(markup=False, highlight=False, soft_wrap=True)
    display = Display(console)
    with _server(collector, port) as server, tempfile.TemporaryDirectory(prefix="steadyrun-demo-") as folder:
        console.print(f"Dashboard: {server.link(token)}\n", style="bold")
        console.print("A tiny transformer learns to add by GRPO, twice: with Steadyrun and without.")
        if fault in STORIES:
            console.print(f"At step {FAULT_STEP}, {STORIES[fault]}.\n")
        plan = Plan(fault if fault in STORIES else None, seed, steps, Path(folder), run_id, server.url, token)
        with display.progress:
            for news in run_both(plan):
                display.show(news)
                if news is None and as_json:
                    _stop_if_given_up(collector, run_id)
        outcome = _outcome(collector, run_id, FAULT_STEP if plan.fault else None)
        console.print("", display.summary(), "", _in_words(outcome), sep="\n")
        if as_json:
            scores = {"final_score": display.scores["guarded"], "unguarded_final_score": display.scores["twin"]}
            print(json.dumps(outcome | scores), flush=True)
            return
        console.print(
            f"\nThe dashboard stays up until Ctrl-C: {server.link(token, f'/ui/runs/{run_id}')}", style="bold"
        )
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            while True:
                signal.pause()


def _server(collector: "Collector", port: int | None) -> "Server":
    from monitor.api.server import Server

    if port is None:
        with suppress(SteadyrunError):
            return Server(collector, port=DEFAULT_PORT)
    return Server(collector, port=port or 0)


def _stop_if_given_up(collector: "Collector", run_id: str) -> None:
    """Nobody is there to resume a run that the policy has paused."""
    from monitor.commands import POLICY
    from monitor.errors import Refused
    from monitor.views import CommandRequest

    with suppress(Refused):
        if any(each.action == "pause" and each.actor == POLICY for each in collector.queries.commands(run_id)):
            collector.controls.command(run_id, "stop", CommandRequest(reason="The demo cannot go on."), "demo")


def _outcome(collector: "Collector", run_id: str, fault_step: int | None) -> dict[str, Any]:
    """From the collector's records. Detection is the first critical incident, or else the fault's first warning."""
    incidents = collector.queries.incidents(run_id)
    detected = [each.step for each in incidents if each.severity == "critical"]
    detected += [each.opened_step for each in incidents if fault_step and each.opened_step >= fault_step]
    restored = [each.branch_step for each in collector.queries.run(run_id).attempts if each.command_id]
    return {
        "rollbacks": len(restored),
        "fault_step": fault_step,
        "detected_step": detected[0] if detected else None,
        "restored_step": restored[-1] if restored else None,
    }


def _in_words(outcome: dict[str, Any]) -> str:
    if outcome["detected_step"] is None:
        return "Steadyrun saw no reason to step in."
    if not outcome["rollbacks"]:
        return f"Steadyrun noticed at step {outcome['detected_step']}, and did not roll back."
    return f"Steadyrun stepped in at step {outcome['detected_step']} and restored step {outcome['restored_step']}."

"""`steadyrun train`."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from trainer_agent.rl.config import Config
    from trainer_agent.rl.loop import StepReport


def train(
    config: Annotated[Path, typer.Argument(help="A TOML file; see docs/trainer.md.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as optimizer.lr=1e-6 steps=200.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="The collector. Default: STEADYRUN_URL, else this machine's.")] = None,
    agent: Annotated[bool, typer.Option(help="Without the agent nothing is watched and no checkpoint is kept.")] = True,
    check: Annotated[bool, typer.Option("--check", help="Print every setting as JSON and do not train.")] = False,
) -> None:
    """Post-train a language model by RL, watched by the collector and rolled back when it breaks."""
    from trainer_agent.errors import SteadyrunError
    from trainer_agent.rl.config_file import load_config
    from trainer_agent.rl.errors import InputError

    try:
        settings = load_config(config, overrides or [])
        if check:
            typer.echo(json.dumps(settings.model_dump(mode="json"), indent=2))
        else:
            _require_packages(settings)
            _train(settings, url, agent)
    except SteadyrunError as error:
        typer.echo(f"steadyrun: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


def _require_packages(config: "Config") -> None:
    from importlib.util import find_spec

    from trainer_agent.rl.errors import InputError

    extras = {"torch": "trainer", "transformers": "trainer"}
    if config.cluster.ray is not None:
        extras["ray"] = "vllm"
    if config.sampler.engine == "vllm":
        extras["vllm"] = "vllm"
    for package, extra in extras.items():
        if find_spec(package) is None:
            raise InputError(f"this config needs {package}: install Steadyrun with its [{extra}] extra")


def _train(config: "Config", url: str | None, guarded: bool) -> None:
    from trainer_agent.rl import loop, restarts

    def say(line: str) -> None:
        # Under torchrun, one rank speaks for all.
        if os.environ.get("RANK", "0") == "0":
            typer.echo(line)

    def show(report: "StepReport") -> None:
        score = "" if report.score is None else f"  score {report.score:.3f}"
        say(
            f"step {report.step}/{config.steps}  reward {report.reward:.3f}  entropy {report.entropy:.3f}  "
            f"grad norm {max(report.grad_norms):.3g}  lr {report.lr:.3g}{score}"
        )

    result = (
        restarts.train_with_restarts(config, on_step=show, url=url) if guarded else loop.train(config, on_step=show)
    )
    say(f"Score on unseen problems after step {result.step}: {result.score:.3f}")
    if result.exported:
        say(f"The model is in {result.exported}")

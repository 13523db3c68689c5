"""The `steadyrun` command."""

import sys

from trainer_agent.errors import SteadyrunError


def main() -> None:
    try:
        from monitor.cli.app import app

        app()
    except ModuleNotFoundError as error:
        # A plain install holds only the agent, so as not to disturb a trainer's environment.
        extra = "trainer" if error.name in ("torch", "transformers") else "server"
        print(f"steadyrun: {error.name} is missing. Install Steadyrun with its [{extra}] extra.", file=sys.stderr)
        sys.exit(2)
    except SteadyrunError as error:
        print(f"steadyrun: {error}", file=sys.stderr)
        sys.exit(2)

"""A trainer whose steps and saves are quicker than the spool, and that is killed as soon as a save counts."""

import os
import signal
from pathlib import Path

from trainer_agent import Agent


def main(folder, die_after=None):
    with Agent("sprinter", run_id="run") as agent:
        agent.checkpoints(folder, every=10, save=lambda path: None, load=lambda path: None)
        for step in agent.steps(50):
            agent.log({"x": step})
            if step - 1 == die_after:
                while f'"step": {die_after},' not in Path(folder, "steadyrun.json").read_text():
                    pass
                os.kill(os.getpid(), signal.SIGKILL)

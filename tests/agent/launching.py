"""Running a script as two real ranks."""

import json
import subprocess
import sys
from pathlib import Path


def run_two_ranks(script_name, folder, timeout):
    """What each rank printed last, as JSON."""
    script = Path(__file__).with_name(script_name)
    ranks = [subprocess.Popen([sys.executable, script, rank, folder], stdout=subprocess.PIPE) for rank in "01"]
    try:
        return [json.loads(rank.communicate(timeout=timeout)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()

import json
import subprocess
import sys

import pytest


def demo(fault, seed):
    command = [sys.executable, "-m", "monitor.cli", "demo", "--json", "--port=0", f"--fault={fault}", f"--seed={seed}"]
    # tests/install runs the third fault, at full length.
    command.append("--steps=80")
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert lines[0].startswith("Dashboard: http://127.0.0.1:")
    return json.loads(lines[-1])


@pytest.mark.timeout(900)
@pytest.mark.slow
@pytest.mark.parametrize("fault", ["lr-spike", "nan-gradient"])
def test_rl_learns_and_the_fault_ruins_only_the_unguarded_run(fault):
    result = demo(fault, 0)
    assert result["detected_step"] >= result["fault_step"]
    assert result["final_score"] > 0.5
    assert result["unguarded_final_score"] < result["final_score"] - 0.25
    if fault == "nan-gradient":
        assert (result["rollbacks"], result["restored_step"]) == (0, None)
    else:
        assert result["rollbacks"] >= 1
        assert result["restored_step"] < result["fault_step"]
    if fault == "lr-spike":
        assert demo(fault, 0) == result, "a seed must reproduce its result"

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.signals.ranks import SCENARIOS


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.signals.ranks"]
    root = Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, str(rank), folder], env=environment, cwd=root) for rank in range(2)]
    try:
        for rank in ranks:
            rank.wait(240)
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_two_ranks(outcomes, scenario):
    for outcome in outcomes:
        assert outcome[scenario] == "passed", outcome[scenario]

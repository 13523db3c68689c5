import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from tests.integrations.transformers.worker import ROOT

HAS_GPU_ENGINE = torch.cuda.is_available() and find_spec("deepspeed")
GPU_MARKS = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU_ENGINE, reason="needs a CUDA device and DeepSpeed")]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.peers), pytest.param("cuda", marks=GPU_MARKS)]
)
def test_routine_overflows_are_no_incident_and_lasting_ones_are(collector, model_path, tmp_path, device):
    environment = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    environment |= {"DS_ACCELERATOR": device, "NCCL_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}
    command = [sys.executable, "-m", "tests.integrations.transformers.deepspeed_worker", device, model_path, tmp_path]
    subprocess.run(command, env=os.environ | environment, cwd=ROOT, check=True)
    results = json.loads((tmp_path / "results.json").read_text())

    for run_id in ("zero2", "zero3"):
        log, skipped_count = results[run_id]["log"], results[run_id]["skipped_count"]
        norms = collector.series(run_id, "grad_norm")
        assert 0 < skipped_count == len(log) - len(norms["steps"]) < len(log)
        assert norms["values"] == pytest.approx([log[step - 1]["grad_norm"] for step in norms["steps"]])
        assert collector.series(run_id, "loss_scale")["values"][:2] == [2**26, 2**25]
        assert collector.series(run_id, "learning_rate")["values"] == [1e-3] * len(norms["steps"])
        assert collector.get(run_id, "incidents") == []

    for run_id in ("static-scale", "bfloat16"):
        assert results[run_id]["skipped_count"] == 7
        assert collector.series(run_id, "update_skipped")["values"] == [0] * 7 + [1] * 7
        incidents = collector.get(run_id, "incidents")
        assert ("critical", "non_finite") in [(incident["severity"], incident["cause"]) for incident in incidents]

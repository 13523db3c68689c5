import subprocess
import sys

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

# The state is on the CPU, so GPU 0 is what it is to any other rank: a device that the process does not use.
SCRIPT = """
import sys
import torch
from trainer_agent.recovery.torch_state import TorchState

TorchState({"model": torch.nn.Linear(4, 4)}).save(sys.argv[1]).result()
print(torch._C._cuda_hasPrimaryContext(0))
"""


def test_a_background_save_creates_no_cuda_context(tmp_path):
    assert subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path], text=True).strip() == "False"
    assert list(tmp_path.glob("*.distcp"))

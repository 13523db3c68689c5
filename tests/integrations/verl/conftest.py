import os
from pathlib import Path

import pytest

from trainer_agent.rl.environment import environment, ray_session


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A local Ray that stays on this machine, with the model and the data in the folder that this gives."""
    folder = tmp_path_factory.mktemp("verl")
    variables = {
        "VERL_USE_EXTERNAL_MODULES": "tests.integrations.verl.cpu",
        "VERL_ENGINE_DEVICE": "cuda",
        "VERL_TEST_FOLDER": str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")])),
        "TORCHDYNAMO_DISABLE": "1",
        "HF_HUB_OFFLINE": "1",
        "TQ_NUM_THREADS": "1",
        "RAY_ENABLE_AUTO_CONNECT": "0",
    }
    with environment(variables), ray_session("local", 12):
        import transfer_queue

        from tests.integrations.verl import training

        training.prepare(folder)
        yield folder
        transfer_queue.close()

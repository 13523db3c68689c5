import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, one_thread):
    from trainer_agent.rl.tiny import ensure_tiny_model

    directory = tmp_path_factory.getbasetemp()
    # xdist's workers have sibling directories, and share one warm-up.
    path = (directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory) / "tiny-model"
    ensure_tiny_model(path, seed=0)
    return path


@pytest.fixture
def make_config(tiny_model, tmp_path):
    """A few quick steps of the tiny model. Takes overrides with dotted keys."""
    from trainer_agent.rl.presets import tiny_config

    def make(overrides=None):
        quick = {"model.path": str(tiny_model), "steps": 4, "rollout.prompts": 8, "evaluation.problems": 64}
        return tiny_config(tmp_path / "run", 0, quick | (overrides or {}))

    return make

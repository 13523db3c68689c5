import multiprocessing
import os

import pytest

from tests.integrations.trackers import OFFLINE

os.environ.update(OFFLINE)


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    from tests.integrations.transformers.trainers import save_model

    # Otherwise every data loader worker imports it again, at each epoch.
    multiprocessing.set_forkserver_preload([save_model.__module__])
    return save_model(tmp_path_factory.mktemp("hf") / "model")

import pytest
import torch

from tests.integrations.transformers.trainers import fine_tuner, guarded, roll_back, series

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.fixture(autouse=True)
def reset_accelerate():
    """Accelerate keeps the device and the precision for the whole process."""
    from accelerate.state import AcceleratorState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("memory_gb", [None, 0], ids=["memory", "disk"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_rollback_replays_the_unguarded_run(collector, model_path, tmp_path, precision, memory_gb):
    settings = {"use_cpu": False, precision: True}
    plain = fine_tuner(model_path, tmp_path / "plain", **settings)
    plain.train()
    trainer = guarded(fine_tuner(model_path, tmp_path / "out", **settings), memory_gb=memory_gb)
    roll_back(trainer, collector, 15, 4).train()

    assert trainer.model.device.type == "cuda"
    assert trainer.record.ran == plain.record.ran[:15] + plain.record.ran[4:]
    assert len(series(collector, trainer, "loss")) == 16
    assert collector.get(trainer.steadyrun.agent.run_id, "incidents") == []

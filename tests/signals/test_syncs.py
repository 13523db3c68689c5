"""What can be shown without a GPU about waiting for one. test_gpu.py asks torch itself."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.signals.reference import batch, observe
from trainer_agent.probe import Probe

aten = torch.ops.aten


class NoWaiting(TorchDispatchMode):
    """With meta tensors for the device: refuses what needs their values, and any blocking copy to or from them."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(each.is_meta for each in given):
            masked = any(each.dtype == torch.bool for each in given[1:])
            sized_by_data = torch.Tag.dynamic_output_shape in operation.tags and (
                operation != aten.index.Tensor or masked
            )
            assert not sized_by_data and torch.Tag.data_dependent_output not in operation.tags, f"{operation} waits"
        if operation == aten._to_copy.default and kwargs.get("device", given[0].device) != given[0].device:
            assert kwargs.get("non_blocking"), f"{operation} waits"
        elif operation == aten.lift_fresh.default:
            assert not given[0].is_meta, "a tensor made from a list waits"
        else:
            assert len({each.device for each in given if each.ndim}) <= 1, f"{operation} waits"
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "waits",
    [
        lambda values: values.sum().item(),
        lambda values: values[values > 0],
        lambda values: values[torch.arange(2)],
        lambda values: values.long().bincount(),
        lambda values: values.cpu(),
        lambda values: torch.ones(3).to(values.device),
    ],
)
def test_the_check_notices_a_wait(waits):
    with NoWaiting(), pytest.raises(AssertionError, match="waits"):
        waits(torch.ones(3, device="meta"))


@pytest.mark.parametrize("algorithm", ["grpo", "gspo", "cispo"])
@pytest.mark.parametrize(("shape", "masked"), [((1, 16384), True), ((300, 16384), True), ((2, 8), False)])
def test_observing_and_draining_never_wait(shape, masked, algorithm):
    logprobs = torch.empty(shape, device="meta", dtype=torch.bfloat16)
    data = {name: batch(shape[0], 8)[name] for name in ("advantages", "rewards", "groups")}  # on the host
    data |= {"sampler": torch.empty(shape), "old": logprobs, "current": logprobs}
    data["mask"] = logprobs.long() if masked else None
    with NoWaiting():
        probe = observe(Probe(), data, algorithm=algorithm)
        probe.observe_rollout(sampler_logprobs=logprobs, old_logprobs=logprobs, token_ids=logprobs.long())
        probe.observe_gradients(logprobs.sum(), max_norm=1.0)
        assert probe.drain()


class Reads(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"):
            self.seen.append(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("clipping", [{"max_norm": 0.1}, {"clip_value": 0.1}, {}])
def test_an_update_reads_once(clipping):
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.ones(8)).backward()
    with Reads() as reads:
        Probe(model).optimizer_step(optimizer, **clipping)
    assert reads.seen == ["tolist"]

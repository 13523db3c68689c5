import gc
import math
import pickle
import weakref

import numpy as np
import pytest
import torch

from tests.signals.reference import assert_matches, batch, histogram, observe, rows, summary_of
from trainer_agent.probe import Probe, summarise
from trainer_agent.protocol import HISTOGRAM_EDGES, StepRecord
from trainer_agent.signals import mismatch, policy
from trainer_agent.signals.arrays import TorchOps, scattered_counts


@pytest.fixture(autouse=True, params=["numpy", "torch"])
def library(request, monkeypatch):
    """CPU tensors go through NumPy. Every test also runs on the operations that a GPU gets."""
    if request.param == "torch":
        for module in (mismatch, policy):
            monkeypatch.setattr(module, "ops_for", lambda tensor: TorchOps())


def rollout(**inputs):
    probe = Probe()
    probe.observe_rollout(**inputs)
    return summarise([probe.drain()])


def update(log_ratios, **inputs):
    probe = Probe()
    log_ratios = torch.as_tensor(log_ratios)
    probe.observe_update(logprobs=log_ratios, old_logprobs=torch.zeros_like(log_ratios), **inputs)
    return summarise([probe.drain()])


@pytest.mark.parametrize("gap", [1e-6, 1e-4, 1e-3, 0.05, 1.0])
@pytest.mark.parametrize("shape", [(16, 8), (12, 200), (20, 16384)])
def test_every_value_matches_float64(shape, gap):
    data = batch(*shape, gap=gap)
    assert_matches(summary_of(data), data, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions(dtype):
    data = batch(dtype=dtype)
    assert_matches(summary_of(data), data)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32, torch.bfloat16])
def test_any_mask_type_and_memory_layout(dtype):
    data = batch()
    strided = {name: values.t().contiguous().t() for name, values in data.items()}
    assert_matches(summary_of(strided | {"mask": strided["mask"].to(dtype)}), data)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "clip"), [("dapo", (0.8, 1.28)), ("gspo", (0.9997, 1.0004)), ("cispo", (0.9, 1.2))]
)
def test_each_algorithm_has_its_own_clipping(algorithm, clip, per_token):
    data = batch(40)
    if per_token:
        data["advantages"] = data["current"].sub(data["old"]).roll(1, 0).nan_to_num().where(data["mask"], math.nan)
    summary = summary_of(data, algorithm=algorithm, clip=clip)
    assert summary.values["policy/clip_fraction"][0] > 0
    assert_matches(summary, data, algorithm=algorithm, clip=clip)


@pytest.mark.parametrize("algorithm", ["grpo", "gspo", "cispo"])
@pytest.mark.parametrize("sequences", [1, 3])
@pytest.mark.parametrize(("start", "end"), [(0, 9000), (700, 9000), (0, 1025), (300, 316)])
def test_responses_without_holes_between_a_prompt_and_padding(start, end, sequences, algorithm):
    data = batch(sequences, 9000) | {"advantages": torch.ones(sequences), "groups": torch.zeros(sequences)}
    data["mask"] = ((torch.arange(9000) >= start) & (torch.arange(9000) < end)).expand(sequences, -1)
    noise = torch.randn(3, sequences, 9000, generator=torch.Generator().manual_seed(0)) * 0.2
    for name, values in zip(("sampler", "old", "current"), -2 - noise.cumsum(0), strict=True):
        data[name] = values.where(data["mask"], math.nan)
    data["advantages"] = noise[0].sign()
    options = {"algorithm": algorithm, "clip": (0.9997, 1.0004)}
    summary = summary_of(data, **options)
    summary.values.setdefault("reward_zero_variance", [1.0])  # One sequence makes no group.
    assert_matches(summary, data, rel=1e-3, **options)
    worst = summary.details["worst_sequences"][0]
    gaps = (data["old"] - data["sampler"]).abs().nan_to_num()
    row, column = divmod(int(gaps.argmax()), 9000)
    assert worst["trainer_logprobs"][column - worst["start"]] == data["old"][row, column]


@pytest.mark.parametrize("shape", [(1, 16384), (4, 16384), (1, 500_000)])
@pytest.mark.parametrize("logprob", [-0.003, -0.3, -1.1])
def test_a_constant_probability_has_no_correlation(shape, logprob):
    sampler = torch.full(shape, logprob)
    old = sampler - torch.rand(shape, generator=torch.Generator().manual_seed(0)) / 10
    assert "mismatch/prob_correlation" not in rollout(sampler_logprobs=sampler, old_logprobs=old).values


def test_a_bound_can_be_off():
    values = update([[-3.0, 0.0, 0.0, 3.0]], clip=(-9, 5.0), algorithm="CISPO").values
    assert (values["policy/clip_low"], values["policy/clip_high"]) == ([0], [0.25])
    assert "policy/bound_low" not in values
    assert "policy/clip_fraction" not in update([[3.0]]).values


def test_a_worked_example():
    values = rollout(sampler_logprobs=[[-5.0]], old_logprobs=[[-15.0]]).values
    assert values["mismatch/k3"] == [pytest.approx(9, abs=1e-3)]
    assert values["mismatch/k3_reverse"] == [pytest.approx(22015, abs=1)]
    assert values["mismatch/js"] == [pytest.approx(4.31, abs=0.005)]
    assert values["mismatch/prob_gap"] == [pytest.approx(0.0067, abs=5e-5)]


def test_one_bad_token_in_a_million():
    sampler = torch.full((100, 10_000), -1.0)
    old = sampler.clone()
    old[7, 7] -= 15
    error = rollout(sampler_logprobs=sampler, old_logprobs=old).values["token_mult_prob_error"]
    assert error == [pytest.approx(1 + math.expm1(15) / 1e6)]


def test_far_tails_stay_exact_and_absurd_ones_finite():
    data = batch()
    data["sampler"][0, 60], data["old"][0, 60], data["current"][0, 60] = -21, -1, -21
    data["sampler"][1, 60], data["old"][1, 60], data["current"][1, 60] = -1, -21, -1
    assert_matches(summary_of(data), data, rel=5e-3)
    data["sampler"][0, 60] = data["old"][1, 60] = -9999
    values = summary_of(data).values
    assert all(math.isfinite(value) for [value] in values.values())
    assert values["mismatch/abs_max"] == [9998]
    assert values["mismatch/prob_gap_max"] == [pytest.approx(math.exp(-1))]


def test_micro_batches_and_drains_add_up():
    data, probe, parts = batch(), Probe(), []
    data["mask"][5] = False
    for piece in (slice(0, 1), slice(1, 5), slice(5, 6), slice(6, 6), slice(6, 12)):
        observe(probe, rows(data, piece))
        if piece.stop % 2:
            parts.append(pickle.loads(pickle.dumps(probe.drain())))
    summary = summarise([*parts, probe.drain()])
    assert_matches(summary, data)
    assert summary.details == summary_of(data).details
    assert summarise(parts) == summarise(parts)


@pytest.mark.parametrize("filler", [0.0, math.inf, -math.inf, 1e30])
def test_what_lies_under_the_mask_changes_nothing(filler):
    data = batch()
    filled = data | {name: data[name].nan_to_num(filler) for name in ("sampler", "old", "current")}
    assert summary_of(filled) == summary_of(data)


def test_an_empty_mask_gives_no_values():
    data = batch()
    summary = summary_of(data | {"mask": torch.zeros_like(data["mask"]), "rewards": None})
    assert (summary.values, summary.histograms, summary.details) == ({"tokens": [0]}, {}, {})


def test_non_finite_tokens_inside_the_mask_are_visible():
    summary = rollout(sampler_logprobs=[[-1.0, math.nan, -math.inf, -1.0]], old_logprobs=[[-1.5, -1.0, -1.0, -1.5]])
    assert summary.values["mismatch/non_finite_fraction"] == [0.5]
    assert summary.values["mismatch/abs_mean"] == [0.5]
    assert summary.histograms["mismatch/token"][-2:] == [1, 1]
    summary = update([[0.1, 0.1], [0.1, math.nan]])
    assert math.isnan(summary.values["policy/kl"][0])
    assert math.isnan(summary.values["policy/log_ratio_max"][0])
    assert summary.histograms["policy/token"][-1] == summary.histograms["policy/sequence"][-1] == 1


def test_a_bin_holds_its_edge_nearer_to_zero():
    edges = torch.tensor(HISTOGRAM_EDGES)
    values = torch.cat([edges, edges.nextafter(torch.zeros(())), torch.tensor([0.0, -0.0, 1e-42, 1e30])])
    histograms = update(values[:, None]).histograms
    assert histograms["policy/token"] == histograms["policy/sequence"] == histogram(values)
    assert max(update([3e-4, 4e-4]).histograms["policy/token"]) == 1


@pytest.mark.parametrize("shape", [(3, 7), (4, 1024)])
def test_the_accelerator_histogram_counts_like_bincount(shape):
    index = torch.randint(0, 2048, shape, dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    assert torch.equal(scattered_counts(index), index.flatten().bincount(minlength=2048))


def test_shifted_logprobs_and_placeholders_are_told_apart():
    old = batch()["old"].nan_to_num(-1.0)
    values = rollout(sampler_logprobs=old.roll(1, 1), old_logprobs=old).values
    assert values["mismatch/abs_mean_shifted"] == [0]
    assert values["mismatch/abs_mean"][0] > 1
    values = rollout(sampler_logprobs=[[0.0, 0.0, -1.0, -1.0]], old_logprobs=[[-2.0, -1e-4, -1.0, -3.0]]).values
    assert values["mismatch/placeholder_fraction"] == [0.25]


def test_the_worst_sequences_come_with_a_window_around_their_worst_token():
    sampler, ids = torch.full((5, 300), -1.0), torch.arange(1500).reshape(5, 300)
    old, mask = sampler.clone(), torch.ones(5, 300)
    old[4, 150], old[1, 298], old[2, 12], old[3, 0], old[0, 5] = -9, -5, -3, -2, -99
    mask[:3, :10] = mask[4, 151] = 0
    summary = rollout(sampler_logprobs=sampler, old_logprobs=old, mask=mask, token_ids=ids)
    worst = summary.details["worst_sequences"]
    assert [(item["gap"], item["start"]) for item in worst] == [(8, 118), (4, 236), (2, 10)]
    assert worst[0]["token_ids"] == list(range(1318, 1382))
    assert worst[0]["trainer_logprobs"][31:34] == [-1, -9, None]
    assert len(worst[2]["sampler_logprobs"]) == 54
    StepRecord.model_validate({"step": 1, "time": 0, **vars(summary)}, strict=True)


def test_inputs_are_neither_changed_nor_kept_and_no_random_number_is_drawn():
    data = batch(width=20)
    data["current"] = data["current"].requires_grad_() * 1
    expected, before = summary_of(data), {name: values.detach().clone() for name, values in data.items()}
    rng = torch.get_rng_state()
    probe = observe(Probe(), data)
    assert torch.equal(torch.get_rng_state(), rng)
    torch.testing.assert_close(data, before, rtol=0, atol=0, equal_nan=True)
    assert all(values.untyped_storage().resizable() for values in data.values())
    for name in data:
        data[name].detach().zero_()
    alive = [weakref.ref(values.untyped_storage()) for values in data.values()]
    del data
    gc.collect()
    assert not any(reference() is not None for reference in alive)
    assert summarise([probe.drain()]) == expected


def test_autocast_and_inference_mode_change_nothing():
    data = batch()
    with torch.inference_mode(), torch.autocast("cpu"):
        part = observe(Probe(), data).drain()
    assert summarise([part]) == summary_of(data)


@pytest.mark.parametrize("algorithm", ["grpo", "gspo", "cispo"])
def test_observing_never_reads_the_data(algorithm):
    # Meta tensors hold no data: any operation that would wait for a GPU raises on them.
    probe = observe(Probe(), {name: values.to("meta") for name, values in batch().items()}, algorithm=algorithm)
    probe.observe_gradients(torch.ones((), device="meta"), max_norm=1.0)
    part = probe.drain()
    assert part
    with pytest.raises(NotImplementedError):
        summarise([part])


def test_arrays_are_taken_like_tensors():
    data = batch()
    assert summary_of({name: values.numpy() for name, values in data.items()}) == summary_of(data)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"old_logprobs": torch.zeros(2, 3), "mask": torch.ones(2, 4)}, r"old_logprobs is \[2, 3\], mask is \[2, 4\]"),
        ({"sampler_logprobs": torch.zeros(2, 3, 5)}, r"\[sequences, tokens\]"),
        ({"sampler_logprobs": [[0.0], [0.0, 0.0]]}, "rectangular"),
        ({"mask": torch.ones(2, 3), "rewards": [1, 2, 3]}, "rewards has 3 values for 2 sequences"),
        ({"rewards": np.zeros((2, 3))}, "one value a sequence"),
        ({"rewards": [1, None]}, "list of numbers"),
        ({"rewards": [1, 2], "groups": ["a"]}, "groups has 1 values"),
        ({"rewards": [1, 2], "groups": 0}, "group size"),
    ],
)
def test_a_wrong_rollout_is_refused_and_leaves_nothing(inputs, message):
    probe = Probe()
    with pytest.raises(ValueError, match=message):
        probe.observe_rollout(**inputs)
    assert not probe.drain()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"advantages": torch.zeros(3)}, r"\[2\] or \[2, 3\]"),
        ({"clip": (0.2, 0.28)}, "bounds around 1"),
        ({"clip": 0.2}, "bounds around 1"),
        ({"algorithm": "sft"}, "one of grpo"),
    ],
)
def test_a_wrong_update_is_refused(inputs, message):
    with pytest.raises(ValueError, match=message):
        update(torch.zeros(2, 3), **inputs)

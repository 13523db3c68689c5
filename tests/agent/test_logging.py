import argparse
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from tests.support import wait_for
from trainer_agent import Agent, Probe
from trainer_agent.protocol import HISTOGRAM_SIZE


def test_a_step_keeps_every_update_and_all_its_signals(collector):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    old, mask = torch.full((2, 4), -1.0), torch.ones(2, 4)
    with Agent("test", model=model) as agent:
        for _ in agent.steps(3):
            rewards = torch.tensor([0.0, 1.0])
            agent.observe_rollout(
                sampler_logprobs=old - 0.5, old_logprobs=old, mask=mask, rewards=rewards, sampler_version=0
            )
            for size in (0.0, 3.0):
                agent.observe_update(
                    logprobs=old + 0.5, old_logprobs=old, mask=mask, advantages=rewards, clip=(0.8, 1.28)
                )
                model(torch.tensor([size, 0.0])).backward()
                agent.optimizer_step(optimizer, max_norm=2.0)
                optimizer.zero_grad()

    def values(name):
        return collector.series(agent.run_id, name)["values"]

    assert collector.series(agent.run_id, "grad_norm")["steps"] == [1, 1, 2, 2, 3, 3]
    assert values("grad_norm") == pytest.approx([1, math.sqrt(10)] * 3)
    assert values("grad_clip_frequency") == pytest.approx([0, 1 / 2, 1 / 3, 2 / 4, 2 / 5, 3 / 6])
    assert values("token_mult_prob_error") == pytest.approx([math.exp(0.5)] * 3)
    assert (values("reward"), values("sampler/lag")) == ([0.5] * 3, [0, 1, 2])
    (histogram,) = collector.get(agent.run_id, "histograms", name="policy/token")
    assert [(len(counts), sum(counts)) for counts in histogram["counts"]] == [(HISTOGRAM_SIZE, 16)] * 3
    assert [each["step"] for each in collector.get(agent.run_id, "details")] == [1]


def test_the_clip_window_is_the_last_hundred_updates(collector):
    with Agent("test") as agent:
        for step in range(150):
            agent.observe_gradients(2.0 if step < 100 else 0.5, max_norm=1.0)
            agent.log({}, step=step)
    assert collector.series(agent.run_id, "grad_clip_frequency")["values"][-1] == 0.5


def test_a_driver_merges_its_workers_probes(collector):
    workers = [Probe(), Probe()]
    with Agent("test") as agent:
        for _ in agent.steps(1):
            workers[0].observe_rollout(rewards=[1.0, 1.0, 1.0])
            workers[1].observe_rollout(rewards=[0.0])
            agent.merge([worker.drain() for worker in workers])
    assert collector.series(agent.run_id, "reward")["values"] == [0.75]


def test_any_scalar_is_logged_and_anything_else_costs_one_warning(collector, caplog):
    tensor = torch.tensor([2.0], requires_grad=True) * 1
    good = {"int": 1, "bool": True, "numpy": np.float32(0.5), "tensor": tensor, "ü/<b> %": -math.inf}
    bad = {"text": "3", "none": None, "many": torch.ones(2), "": 1, 5: 1, "a\nb": 1, "x" * 201: 1}
    with Agent("test") as agent:
        for step in (1, 2):
            agent.log(bad | good, step=step)
    assert collector.get(agent.run_id)["series"] == sorted(good)
    assert [collector.series(agent.run_id, name)["values"][0] for name in good] == [1, 1, 0.5, 2, "-Infinity"]
    assert caplog.text.count("is not logged") == len(bad)


def test_a_series_that_goes_back_starts_an_attempt_and_a_late_one_does_not(collector):
    with Agent("test") as agent:
        for step in range(1, 6):
            agent.log({"loss": 1}, step=step)
        agent.log({"eval": 9}, step=2)
        agent.log({"loss": 2}, step=4)
    assert collector.series(agent.run_id, "loss") == {"steps": [1, 2, 3, 4], "values": [1, 1, 1, 2]}
    assert collector.series(agent.run_id, "loss", attempt=1)["steps"] == [1, 2, 3, 4, 5]
    assert collector.series(agent.run_id, "eval") == {"steps": [2], "values": [9]}


def test_a_run_is_its_id_and_not_its_name(collector):
    for run_id, start in (("a", 1), (None, 1), ("a", 3)):
        with Agent("same", run_id=run_id) as agent:
            for step in agent.steps(start + 1, start=start):
                agent.log({"x": step})
    # One that dies before its first step leaves the history as it was.
    Agent("same", run_id="a").close()
    assert collector.http.get("/api/v1/runs").json()["total"] == 2
    assert collector.series("a", "x")["steps"] == [1, 2, 3, 4]


def test_a_second_trainer_fences_the_first(collector, caplog):
    with Agent("first", run_id="a") as first, Agent("second", run_id="a") as second:
        for agent, value in ((first, 1), (second, 2)):
            agent.log({"x": value}, step=1)
            assert agent.flush(60)
        first.log({"x": 1}, step=2)
        wait_for(lambda: "taken over" in caplog.text)
        first.close()
        assert collector.get("a")["state"] == "running"
    assert collector.series("a", "x")["values"] == [2]
    assert collector.series("a", "x", attempt=1)["values"] == [1, 1]


def test_a_crash_keeps_its_step_and_its_reason(collector):
    with pytest.raises(ZeroDivisionError), Agent("test") as agent:
        for step in agent.steps(5):
            agent.log({"x": step})
            agent.log({"y": 1 / (step - 3)})
    run = collector.get(agent.run_id)
    assert (run["state"], run["state_detail"]) == ("failed", "ZeroDivisionError: division by zero")
    assert collector.series(agent.run_id, "x")["steps"] == [1, 2, 3]


def test_the_config_is_recorded_without_its_secrets(collector):
    @dataclass
    class Hub:
        hub_token: str = "hf_secret"
        max_tokens: int = 5

    config = argparse.Namespace(
        lr=math.inf, hub=Hub(), eos_token="</s>", db="pg://me:secret@db/x", env={"WANDB_API_KEY": "secret"}
    )
    with Agent("test", config=config) as agent:
        pass
    assert collector.get(agent.run_id)["attempts"][0]["config"] == {
        "lr": "inf",
        "hub": {"hub_token": "[hidden]", "max_tokens": 5},
        "eos_token": "</s>",
        "db": "pg://me:[hidden]@db/x",
        "env": {"WANDB_API_KEY": "[hidden]"},
    }


def test_values_are_forwarded_and_a_failing_tracker_costs_one_warning(caplog):
    def forward(step, values):
        seen.append((step, values["x"]))
        raise ConnectionError(step)

    seen = []
    with Agent("test", forward=forward) as agent:
        for step in agent.steps(2):
            agent.log({"x": 10 * step})
            agent.log({"x": 0})
    assert seen == [(1, 10), (2, 20)]
    assert caplog.text.count("forwarding failed") == 1


def test_batches_makes_one_pass_a_call():
    with Agent("test") as agent:
        assert list(agent.batches("ab")) == [(1, "a"), (2, "b")]
        assert list(agent.batches("ab", epochs=2)) == [(3, "a"), (4, "b"), (5, "a"), (6, "b")]
        assert list(agent.batches("ab", 9)) == [(7, "a"), (8, "b"), (9, "a")]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda folder: Agent(""), "name"),
        (lambda folder: Agent("x", run_id="../up"), "run_id"),
        (lambda folder: Agent("x", url="host:1"), "URL"),
        (lambda folder: Agent("x", on_critical="panic"), "on_critical"),
        (lambda folder: Agent("x").log({"a": 1}), "step="),
        (lambda folder: Agent("x").checkpoints(folder, save=print), "both save= and load="),
        (lambda folder: Agent("x").checkpoints(folder, every=0, save=print, load=print), "every"),
        (lambda folder: Agent("x").checkpoints(folder, state={"step": 3}), "cannot be restored"),
    ],
)
def test_misuse_is_explained_at_once(misuse, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        misuse(tmp_path / "ckpt")

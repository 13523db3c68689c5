"""Drives a training run from outside, as an operator would."""

from concurrent.futures import ThreadPoolExecutor

from tests.support import wait_for
from trainer_agent.rl.loop import build_agent, train


def checkpoint_at(collector, run_id, step):
    return wait_for(lambda: next((c for c in collector.get(run_id, "checkpoints") if c["step"] == step), None))["id"]


def train_through_rollback(config, collector, *, at, to, remedies=None):
    """Pause after step `at`, then roll back to step `to` and go on. Returns the result and the run's id."""
    with build_agent(config) as agent, ThreadPoolExecutor(1) as operator:
        operating = []

        def roll_back():
            try:
                wait_for(lambda: collector.get(agent.run_id)["state"] == "paused")
                assert agent.step == at
                target = checkpoint_at(collector, agent.run_id, to)
                collector.post(
                    agent.run_id, "rollback", checkpoint_id=target, remedies=remedies or {}
                ).raise_for_status()
            except BaseException:
                collector.post(agent.run_id, "stop")
                raise

        def on_step(report):
            if report.step == at and not operating:
                collector.post(agent.run_id, "pause").raise_for_status()
                operating.append(operator.submit(roll_back))

        result = train(config, agent=agent, on_step=on_step)
        operating[0].result()
    assert [(rollback.from_step, rollback.to_step) for rollback in agent.rollbacks] == [(at, to)]
    return result, agent.run_id

"""The training loop, the same in one process, under torchrun and on Ray."""

import json
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
from transformers.utils.logging import disable_progress_bar

from trainer_agent import Agent
from trainer_agent.protocol import Signal
from trainer_agent.rl.batches import plan_updates
from trainer_agent.rl.cluster import Cluster, LearnerSnapshots, join_torchrun, on_first_rank, start_cluster
from trainer_agent.rl.config import Config
from trainer_agent.rl.data import Data
from trainer_agent.rl.errors import InputError
from trainer_agent.rl.faults import Effects, Faults
from trainer_agent.rl.rewards import Reward, load_reward, require_answers
from trainer_agent.rl.rollout import Rollouts
from trainer_agent.rl.sync import WeightSync
from trainer_agent.rl.tiny import ensure_tiny_model
from trainer_agent.rl.unguarded import Unguarded

UNSCORED = "reward_unscored_fraction"


@dataclass
class StepReport:
    step: int
    reward: float
    loss: float
    entropy: float
    lr: float
    grad_norms: list[float]
    # Only at the steps that `evaluation.every` picks.
    score: float | None = None


@dataclass
class Result:
    # The mean reward of greedy answers to unseen problems, after the last step.
    score: float
    # Short of `config.steps` if the run was stopped.
    step: int
    # Of the final weights: equal for two runs that ended bit-identical.
    checksum: int
    # Every step that was run, in order, those that a rollback abandoned included.
    history: list[StepReport] = field(default_factory=list)
    exported: Path | None = None


@dataclass
class Progress:
    """What a checkpoint holds besides weights and optimizer. A step's randomness is a function of it."""

    step: int = 0
    position: int = 0
    lr_scale: float = 1.0
    lr_cap: float | None = None
    # Once set, it stands in for the config's seed.
    reseed: int | None = None


def build_agent(config: Config, **options: Any) -> Agent:
    """An agent with the config's `guard` settings. `options` go to `Agent` too, such as `url` and `token`."""
    join_torchrun(config)
    # The agent and the rules are not told about planted faults.
    settings = config.model_dump(mode="json", exclude={"faults"})
    guard = config.guard.model_dump(exclude={"checkpoint_every", "memory_gb"})
    try:
        return Agent(config.name, config=settings, **guard | options)
    except ValueError as error:
        raise InputError(str(error)) from None


def prepare(config: Config) -> tuple[Data, Reward]:
    """Load what the user supplies, so that a mistake in it shows before anything costly starts."""
    disable_progress_bar()
    reward = load_reward(config.data.reward)
    if config.model.tiny:
        warm_up = partial(ensure_tiny_model, config.model.path, config.seed, target=config.model.tiny_accuracy)
        on_first_rank(warm_up) if join_torchrun(config) else warm_up()
    data = Data(config)
    if config.data.reward is None:
        require_answers(data.train + data.eval)
    return data, reward


def train(
    config: Config,
    *,
    agent: Agent | Unguarded | None = None,
    on_step: Callable[[StepReport], None] | None = None,
    faults: Faults | None = None,
    prepared: tuple[Data, Reward] | None = None,
) -> Result:
    """Train to the last step or a stop command. The caller closes `agent`; without one, nothing watches the run.

    To start again after a failure, pass the same `faults`, so that a passing one does not strike twice.
    """
    data, reward = prepared or prepare(config)
    agent = agent or Unguarded()
    guarded = not isinstance(agent, Unguarded)
    with start_cluster(config, guarded) as cluster, ThreadPoolExecutor(1) as background:
        if any(fault.rank >= cluster.ranks for fault in config.faults):
            raise InputError(f"a fault names a rank that does not exist: the last is {cluster.ranks - 1}")
        rollouts = Rollouts(config, data, reward, cluster)
        return _Loop(config, agent, cluster, rollouts, faults or Faults(config.faults), background).run(on_step)


def learning_rate(config: Config, step: int) -> float:
    optimizer = config.optimizer
    if step <= optimizer.warmup_steps:
        return optimizer.lr * step / optimizer.warmup_steps
    done = (step - 1 - optimizer.warmup_steps) / (config.steps - optimizer.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return optimizer.lr * factors[optimizer.schedule]


class _Loop:
    def __init__(
        self,
        config: Config,
        agent: Agent | Unguarded,
        cluster: Cluster,
        rollouts: Rollouts,
        faults: Faults,
        background: ThreadPoolExecutor,
    ) -> None:
        self.config = config
        self.agent = agent
        self.cluster = cluster
        self.rollouts = rollouts
        self.faults = faults
        self.background = background
        self.sync = WeightSync(config, cluster)
        self.progress = Progress()

    def run(self, on_step: Callable[[StepReport], None] | None) -> Result:
        config, agent = self.config, self.agent
        if isinstance(agent, Agent):
            self.claim_output()
        self.sync.rebuild(0, Effects())
        self.sync.rest()
        agent.remedies(
            resync=self.resync, skip_data=self.skip_data, reseed=self.reseed, scale_lr=self.scale_lr, cap_lr=self.cap_lr
        )
        agent.checkpoints(
            config.output / "checkpoints",
            every=config.guard.checkpoint_every,
            save=self.save,
            load=self.load,
            finite=lambda: all(self.cluster.learners("finite")),
            snapshots=LearnerSnapshots(self.cluster),
        )
        history = []
        for step in agent.steps(config.steps):
            history.append(self.step(step))
            if on_step:
                on_step(history[-1])

        last = history[-1] if history else None
        score = last.score if last and last.step == self.progress.step and last.score is not None else self.evaluate()
        exported = self.export() if config.export else None
        return Result(score, self.progress.step, self.cluster.checksum(), history, exported)

    def claim_output(self) -> None:
        """The agent continues whichever run the folder holds, which would silently replace another model's weights."""
        output, first_weights = self.config.output, f"{self.cluster.checksum():016x}"

        def claim() -> str:
            mark = output / "first-weights"
            try:
                if not (mark.exists() and (output / "checkpoints").exists()):
                    output.mkdir(parents=True, exist_ok=True)
                    mark.write_text(first_weights)
                same = mark.read_text() == first_weights
            except OSError as error:
                return f"cannot write to {output}: {error.strerror}"
            return "" if same else f"{output} holds a run that began from another model; choose another output"

        if problem := self.cluster.once(claim):
            raise InputError(problem)

    def step(self, step: int) -> StepReport:
        config, agent, progress = self.config, self.agent, self.progress
        self.faults.begin_step(step)
        effects = self.effects(step)
        rng = np.random.default_rng([config.seed if progress.reseed is None else progress.reseed, step])
        with agent.phase("sync"):
            version = self.sync.push(step - 1, effects, verify=_is_due(step, config.sampler.verify_every))
        with agent.phase("generate"):
            rollout = self.rollouts.collect(progress.position, rng, effects)
            self.sync.rest()
        with agent.phase("update"):
            lr = min(learning_rate(config, step) * effects.lr_factor * progress.lr_scale, progress.lr_cap or math.inf)
            plans = plan_updates(rollout.episodes, config, self.cluster.ranks, rng)
            learned = self.cluster.learners("learn", lr, effects, each=plans)
        progress.step = step
        progress.position += len(rollout.rewards)

        scored = ~np.isnan(rollout.rewards)
        rewards = rollout.rewards[scored]
        report = StepReport(
            step=step,
            reward=float(rewards.mean()) if len(rewards) else math.nan,
            loss=sum(rank.loss for rank in learned),
            entropy=sum(rank.entropy for rank in learned) / sum(len(episode.response) for episode in rollout.episodes),
            lr=lr,
            grad_norms=learned[0].grad_norms,
        )
        if self.cluster.leads:
            agent.merge([rank.signals for rank in learned])
            agent.observe_rollout(rewards=rewards, groups=scored.nonzero()[0])
            agent.observe_rollout(truncated=rollout.truncated, sampler_version=version)
        agent.log({Signal.LOSS: report.loss, Signal.ENTROPY: report.entropy, UNSCORED: 1 - scored.mean()})
        if _is_due(step, config.evaluation.every) or step == config.steps:
            with agent.phase("evaluate"):
                report.score = self.evaluate()
            agent.log({Signal.EVAL_SCORE: report.score})
        return report

    def effects(self, step: int) -> Effects:
        return self.faults.at(step, self.progress.position // self.config.rollout.prompts + 1)

    def evaluate(self) -> float:
        if self.config.evaluation.engine == "trainer":
            return self.rollouts.evaluate()
        self.sync.push(self.progress.step, self.effects(self.progress.step))
        score = self.rollouts.evaluate()
        self.sync.rest()
        return score

    def export(self) -> Path:
        # An earlier export of the same step may hold other weights, so it stays.
        first = self.config.output.resolve() / f"model-{self.progress.step}"
        names = chain([first], (first.with_name(f"{first.name}-{number}") for number in count(2)))
        path = self.cluster.once(lambda: next(name for name in names if not name.exists()))
        self.cluster.learners("export", path)
        return path

    def save(self, path: str | Path) -> Future:
        if self.cluster.leads:
            Path(path, "progress.json").write_text(json.dumps(asdict(self.progress)))
        self.cluster.learners("save", Path(path).resolve())
        return self.background.submit(self.cluster.wait_for_save)

    def load(self, path: str | Path) -> None:
        self.cluster.learners("load", Path(path).resolve())
        self.progress = Progress(**self.cluster.once(lambda: json.loads(Path(path, "progress.json").read_text())))

    def resync(self) -> None:
        self.faults.sampler_was_reset()
        self.sync.rebuild(self.progress.step, self.effects(self.progress.step))
        self.sync.rest()

    def skip_data(self, steps: int) -> None:
        self.progress.position += steps * self.config.rollout.prompts

    def reseed(self, seed: int) -> None:
        self.progress.reseed = seed

    def scale_lr(self, factor: float) -> None:
        self.progress.lr_scale *= factor

    def cap_lr(self, limit: float) -> None:
        self.progress.lr_cap = limit


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0

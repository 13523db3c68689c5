"""Sampling groups of responses, scoring them, and evaluation."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np

from trainer_agent.rl.batches import Episode
from trainer_agent.rl.cluster import Cluster
from trainer_agent.rl.config import Config
from trainer_agent.rl.data import Data, Problem
from trainer_agent.rl.faults import Effects
from trainer_agent.rl.losses import group_advantages
from trainer_agent.rl.rewards import Reward, score
from trainer_agent.rl.sampling import Request, Response, Sampling


@dataclass
class Rollout:
    episodes: list[Episode]
    # [groups, samples] of all that were drawn, those that dynamic sampling left out included. NaN is "not scored".
    rewards: np.ndarray
    truncated: list[bool]


class Rollouts:
    def __init__(self, config: Config, data: Data, reward: Reward, cluster: Cluster) -> None:
        self._config = config
        self._data = data
        self._reward = reward
        self._cluster = cluster
        self._sampling = Sampling(config.rollout.max_new_tokens, data.stop_tokens, config.rollout.temperature)

    def collect(self, position: int, rng: np.random.Generator, effects: Effects) -> Rollout:
        """Sample for the problems from `position` on. It uses as many as `rewards` has rows."""
        prompts, group_size = self._config.rollout.prompts, self._config.rollout.group_size
        algorithm = self._config.algorithm
        drawn: list[np.ndarray] = []
        groups: list[list[Episode]] = []
        informative: list[bool] = []
        while len(drawn) < algorithm.sampling_rounds and sum(informative) < prompts:
            problems = self._data.take(position + len(groups), prompts)
            requests = [
                Request(prompt, int(seed))
                for prompt in self._data.encode(problems)
                for seed in rng.integers(2**63, size=group_size)
            ]
            responses = self._sample(requests, effects)
            rewards = self._score(problems, responses).reshape(prompts, group_size)
            if effects.inverted_rewards or effects.dead_reward:
                rewards = np.zeros_like(rewards) if effects.dead_reward else 1 - rewards
            penalties = self._overlong_penalties(responses).reshape(rewards.shape)
            advantages = group_advantages(rewards - penalties, algorithm.scale_advantages)
            episodes = [
                Episode(request.prompt, response.tokens, response.logprobs, advantage)
                for request, response, advantage in zip(requests, responses, advantages.ravel().tolist(), strict=True)
            ]
            drawn.append(rewards)
            groups += [episodes[start : start + group_size] for start in range(0, len(episodes), group_size)]
            informative += (np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1)).tolist()

        truncated = [episode.response[-1] not in self._data.stop_tokens for group in groups for episode in group]
        if algorithm.sampling_rounds > 1:
            # If the rounds run out, uniform groups fill the batch, so that its size never changes.
            groups = [*compress(groups, informative), *compress(groups, (not flag for flag in informative))]
        kept = [episode for group in groups[:prompts] for episode in group]
        return Rollout(kept, np.concatenate(drawn), truncated)

    def evaluate(self) -> float:
        """The mean reward of greedy answers to the unseen problems."""
        requests = [Request(prompt, 0) for prompt in self._data.encode(self._data.eval)]
        greedy = replace(self._sampling, temperature=0)
        if self._config.evaluation.engine == "trainer":
            responses = _interleave(self._cluster.learners("answer", requests, greedy))
        else:
            responses = self._generate(requests, greedy)
        rewards = self._score(self._data.eval, responses)
        scored = rewards[~np.isnan(rewards)]
        return float(scored.mean()) if len(scored) else math.nan

    def _sample(self, requests: list[Request], effects: Effects) -> list[Response]:
        temperature = self._sampling.temperature * effects.temperature_factor
        sampling = replace(self._sampling, temperature=temperature, raw_logprobs=effects.raw_logprobs)
        responses = self._generate(requests, sampling)
        if effects.shifted_logprobs:
            return [Response(response.tokens, [*response.logprobs[1:], 0.0]) for response in responses]
        return responses

    def _generate(self, requests: list[Request], sampling: Sampling) -> list[Response]:
        engines = self._cluster.engines
        shares = [requests[engine::engines] for engine in range(engines)]
        return _interleave(self._cluster.samplers("generate", sampling, each=shares))

    def _score(self, problems: list[Problem], responses: list[Response]) -> np.ndarray:
        def score_all() -> np.ndarray:
            stops, each = self._data.stop_tokens, len(responses) // len(problems)
            texts = self._data.decode([r.tokens[:-1] if r.tokens[-1] in stops else r.tokens for r in responses])
            work = partial(score, self._reward), texts, (problem for problem in problems for _ in range(each))
            # One thread means this one: checkers that time out by signal work nowhere else.
            if self._config.data.reward_threads == 1:
                return np.array(list(map(*work)))
            with ThreadPoolExecutor(self._config.data.reward_threads) as pool:
                return np.array(list(pool.map(*work)))

        # A reward function may be slow or not repeatable, so ranks do not each run it.
        return self._cluster.once(score_all)

    def _overlong_penalties(self, responses: list[Response]) -> np.ndarray:
        buffer = self._config.algorithm.overlong_tokens
        lengths = np.array([len(response.tokens) for response in responses])
        return np.maximum(lengths - (self._sampling.max_new_tokens - buffer), 0) / max(buffer, 1)


def _interleave(shares: list[list[Response]]) -> list[Response]:
    """Undo dealing out with `[index::count]`."""
    return [shares[index % len(shares)][index // len(shares)] for index in range(sum(map(len, shares)))]

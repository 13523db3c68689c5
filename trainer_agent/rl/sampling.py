"""What a sampler is, and the one that decodes with transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from trainer_agent.rl.config import Config
from trainer_agent.rl.policy import Policy, resolve_dtype
from trainer_agent.rl.weights import checksum, round_to_bits


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    # Each request has its own, so that a response does not depend on how requests are batched or dealt out.
    seed: int


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_tokens: tuple[int, ...]
    # 0 is greedy.
    temperature: float
    # Report logprobs from before the temperature, as vLLM does unless told otherwise.
    raw_logprobs: bool = False


@dataclass
class Response:
    tokens: list[int]
    logprobs: list[float]


class Sampler(Protocol):
    """Holds its own copy of the weights. The weight-update methods are those of vLLM's `VLLMWeightSyncClient`."""

    def generate(self, requests: list[Request], sampling: Sampling) -> list[Response]: ...
    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None: ...
    def shutdown_weight_transfer_engine(self) -> None: ...
    def start_weight_update(self) -> None: ...
    def update_weights(self, update_info: dict[str, Any]) -> None: ...
    def finish_weight_update(self) -> None: ...
    def set_weight_version(self, version: str) -> None: ...
    def weight_version(self) -> str: ...
    def checksum(self) -> int: ...
    def quantise(self, bits: float) -> None: ...
    def sleep(self) -> None: ...
    def wake(self) -> None: ...


class TransformersSampler:
    def __init__(self, config: Config, device: str) -> None:
        self._device = torch.device(device)
        self._batch_size = config.sampler.batch_size
        self._policy = Policy(config.model, sampler_dtype(config, device)).requires_grad_(False).to(self._device)
        self._parameters = dict(self._policy.lm.named_parameters())
        self._version = ""

    def generate(self, requests: list[Request], sampling: Sampling) -> list[Response]:
        starts = range(0, len(requests), self._batch_size)
        batches = (requests[start : start + self._batch_size] for start in starts)
        return [response for batch in batches for response in decode(self._policy, batch, sampling, self._device)]

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        """Tensors arrive with each call, so there is no connection to open or close."""

    def shutdown_weight_transfer_engine(self) -> None:
        pass

    def start_weight_update(self) -> None:
        pass

    def update_weights(self, update_info: dict[str, Any]) -> None:
        for name, weight in update_info["weights"]:
            self._parameters[name].copy_(weight)

    def finish_weight_update(self) -> None:
        pass

    def set_weight_version(self, version: str) -> None:
        self._version = version

    def weight_version(self) -> str:
        return self._version

    def checksum(self) -> int:
        return checksum(self._parameters.values())

    def quantise(self, bits: float) -> None:
        round_to_bits(self._parameters.values(), bits)

    def sleep(self) -> None:
        self._move(torch.device("cpu"))
        torch.cuda.empty_cache()

    def wake(self) -> None:
        self._move(self._device)

    def _move(self, device: torch.device) -> None:
        self._parameters = dict(self._policy.to(device).lm.named_parameters())


def sampler_dtype(config: Config, device: str) -> torch.dtype:
    precision = config.sampler.precision
    return resolve_dtype(config.model.precision if precision == "auto" else precision, device)


def build_sampler(config: Config, device: str) -> Sampler:
    if config.sampler.engine == "transformers":
        return TransformersSampler(config, device)
    from trainer_agent.rl.vllm_sampler import VllmSampler

    return VllmSampler(config, device)


@torch.no_grad()
def decode(
    policy: Policy,
    requests: list[Request],
    sampling: Sampling,
    device: torch.device,
    all_done: Callable[[Tensor], bool] = lambda done: bool(done.all()),
) -> list[Response]:
    """Decode a batch with a key-value cache. Ranks of a sharded policy agree on when to stop through `all_done`."""
    width = max(len(request.prompt) for request in requests)
    padding = [width - len(request.prompt) for request in requests]
    tokens = torch.tensor([[0] * pad + r.prompt for pad, r in zip(padding, requests, strict=True)], device=device)
    positions = torch.arange(width + sampling.max_new_tokens, device=device) - tokens.new_tensor(padding)[:, None]
    attention_mask = (positions >= 0).long()
    positions = positions.clamp(min=0)
    draws = np.stack([np.random.default_rng(request.seed).random(sampling.max_new_tokens) for request in requests])
    uniforms = torch.from_numpy(draws).to(device)
    stop_tokens = tokens.new_tensor(sampling.stop_tokens)

    done = torch.zeros(len(requests), dtype=torch.bool, device=device)
    lengths = torch.zeros_like(done, dtype=torch.long)
    cache, chosen, logprobs = None, [], []
    for index in range(sampling.max_new_tokens):
        end = width + index
        logits, cache = policy(
            input_ids=tokens,
            attention_mask=attention_mask[:, :end],
            position_ids=positions[:, end - tokens.shape[1] : end],
            cache=cache,
        )
        tokens, logprob = _pick(logits.float(), uniforms[:, index, None], sampling)
        chosen.append(tokens)
        logprobs.append(logprob)
        lengths += ~done
        done |= torch.isin(tokens[:, 0], stop_tokens)
        if all_done(done):
            break
    rows = zip(torch.cat(chosen, 1).tolist(), torch.cat(logprobs, 1).tolist(), lengths.tolist(), strict=True)
    return [Response(row[:length], values[:length]) for row, values, length in rows]


def _pick(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    logprobs = (logits / (sampling.temperature or 1)).log_softmax(dim=-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(dim=-1, keepdim=True)
    else:
        cumulative = logprobs.exp().cumsum(dim=-1, dtype=torch.float64)
        tokens = (cumulative <= uniforms * cumulative[:, -1:]).sum(dim=-1, keepdim=True)
    return tokens, (logits.log_softmax(dim=-1) if sampling.raw_logprobs else logprobs).gather(1, tokens)

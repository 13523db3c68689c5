"""One trainer rank. It is the same class in the driver's process, under torchrun and as a Ray actor."""

import math
import threading
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer_agent import Probe
from trainer_agent.recovery.torch_state import TorchState
from trainer_agent.rl.batches import MicroBatch, Share
from trainer_agent.rl.config import Config
from trainer_agent.rl.export import export_model
from trainer_agent.rl.faults import Effects
from trainer_agent.rl.losses import policy_loss
from trainer_agent.rl.policy import Policy, resolve_dtype
from trainer_agent.rl.sampling import Request, Response, Sampling, decode, sampler_dtype
from trainer_agent.rl.weights import HostLink, Link, Weights, checksum


@dataclass
class Learned:
    """One rank's account of a step. Summing `loss` and `entropy` over ranks gives the whole."""

    # Tensors while they are added up, which spares the device a wait; then floats.
    loss: Any = 0.0
    entropy: Any = 0.0
    grad_norms: list[float] = field(default_factory=list)
    signals: Any = None


class Learner:
    def __init__(self, config: Config, device: str, guarded: bool, sharded: bool) -> None:
        """With `sharded`, the default process group holds the ranks."""
        self._config = config
        self._device = torch.device(device)
        self._dtype = resolve_dtype(config.model.precision, device)
        self._sharded = sharded
        self._rank, self._ranks = (dist.get_rank(), dist.get_world_size()) if sharded else (0, 1)

        self._policy = self._load_policy()
        if config.model.activation_checkpointing:
            self._policy.checkpoint_activations()
        self._reference = self._load_policy().requires_grad_(False) if config.algorithm.kl_coefficient else None
        self._adam = config.optimizer.model_dump(include={"lr", "betas", "eps", "weight_decay"})
        self._optimizer = torch.optim.AdamW(self._policy.parameters(), **self._adam, fused=True)
        self._probe = Probe(self._policy.lm) if guarded else None
        self._state = TorchState(
            {"model": self._policy, "optimizer": self._optimizer}, memory_gb=config.guard.memory_gb
        )
        self._saving: Future | None = None
        stale_patterns = [fault.parameters for fault in config.faults if fault.kind == "partial-sync"]
        self._weights = Weights(self._policy.lm, sampler_dtype(config, device), stale_patterns)
        self._link: Link | None = None

    def learn(self, shares: list[Share], lr: float, effects: Effects) -> Learned:
        if self._rank in effects.hung_ranks:
            threading.Event().wait()
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        learned = Learned()
        updates = [[MicroBatch.pad(episodes, self._device) for episodes in share.micro_batches] for share in shares]
        with torch.no_grad(), self._precision():
            for index, batches in enumerate(updates):
                for batch in batches:
                    # The first update still has the old weights, so its own forward pass will do.
                    if index > 0:
                        logprobs, entropy = self._policy(batch, self._config.rollout.temperature)
                        self._set_old_logprobs(batch, logprobs, entropy, learned)
                    if self._reference:
                        batch.reference_logprobs, _ = self._reference(batch, self._config.rollout.temperature)

        passes = list(zip(shares, updates, strict=True)) * self._config.algorithm.epochs
        for index, (share, batches) in enumerate(passes):
            for batch in batches:
                loss = self._loss(batch, learned) / share.count
                # FSDP averages gradients over ranks, but each rank's loss is already a part of the mean.
                (loss * self._ranks).backward()
                learned.loss += loss.detach() / len(passes)
            if index == 0 and self._rank in effects.nan_ranks:
                self._spoil_gradient()
            learned.grad_norms.append(self._step())
        learned.loss, learned.entropy = float(learned.loss), float(learned.entropy)
        learned.signals = self._probe.drain() if self._probe else None
        return learned

    def answer(self, requests: list[Request], sampling: Sampling) -> list[Response]:
        """This rank's share, `requests[rank::ranks]`, decoded with the trainer's own weights."""
        responses = []
        size = self._config.sampler.batch_size * self._ranks
        for start in range(0, len(requests), size):
            mine = requests[start : start + size][self._rank :: self._ranks]
            with self._precision():
                decoded = decode(self._policy, mine or requests[:1], sampling, self._device, self._all_done)
            responses += decoded[: len(mine)]
        self._reshard()
        return responses

    def connect(self, client: Any, transfer: str) -> None:
        """Build the link to the samplers afresh. Ranks that only help to gather get no `client`."""
        if self._link:
            self._link.shutdown()
        if client:
            client.shutdown_weight_transfer_engine()
        bucket_bytes = int(self._config.sampler.bucket_megabytes * 2**20)
        if transfer == "host":
            self._link = HostLink(self._weights, client, bucket_bytes, self._config.cluster.ray is not None)
        else:
            from trainer_agent.rl.vllm_transfer import gpu_link

            self._link = gpu_link(self._config, transfer, self._weights, client, self._rank, bucket_bytes)

    def send_weights(self, effects: Effects) -> None:
        assert self._link
        if effects.nothing_sent:
            return
        self._weights.stale_patterns = effects.unsent
        self._link.send_weights()

    def checksum(self, as_sent: bool) -> int:
        """Of this rank's shards, or of what the sampler should hold of them."""
        dtype = self._weights.dtype if as_sent else torch.float32
        return checksum(_local(value).to(dtype) for value in self._policy.parameters())

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def save(self, path: Path) -> None:
        """Returns once the state is copied; `wait_for_save` returns once it is written."""
        self._saving = self._state.save(path)

    def wait_for_save(self) -> None:
        assert self._saving
        self._saving.result()

    def load(self, path: Path) -> None:
        self._state.load(path)
        # A run may be started again with other settings, and those count.
        for group in self._optimizer.param_groups:
            group.update(self._adam)

    def keep(self, folders: list[Path]) -> None:
        self._state.keep(folders)

    def pin(self, folder: Path) -> bool:
        return self._state.pin(folder)

    def unpin(self) -> None:
        self._state.unpin()

    def finite(self) -> bool:
        return self._state.finite()

    def export(self, path: Path) -> None:
        export_model(self._policy.lm, self._config.model, path, write=self._rank == 0)

    def _load_policy(self) -> Policy:
        if not self._sharded:
            return Policy(self._config.model, torch.float32).to(self._device)
        from torch.distributed.device_mesh import init_device_mesh

        # Loaded in the file's own dtype, the weights stay memory-mapped until `shard` takes its part of each layer.
        policy = Policy(self._config.model, "auto")
        policy.shard(init_device_mesh(self._device.type, (self._ranks,)), self._dtype)
        return policy

    def _precision(self) -> AbstractContextManager:
        if self._sharded or self._dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self._device.type, self._dtype)

    def _set_old_logprobs(self, batch: MicroBatch, logprobs: Tensor, entropy: Tensor, learned: Learned) -> None:
        batch.old_logprobs = logprobs.detach()
        learned.entropy += entropy
        if self._probe:
            self._probe.observe_rollout(
                sampler_logprobs=batch.sampler_logprobs,
                old_logprobs=batch.old_logprobs,
                mask=batch.mask,
                token_ids=batch.responses,
            )

    def _loss(self, batch: MicroBatch, learned: Learned) -> Tensor:
        algorithm = self._config.algorithm
        with self._precision():
            logprobs, entropy = self._policy(batch, self._config.rollout.temperature)
        if batch.old_logprobs is None:
            self._set_old_logprobs(batch, logprobs, entropy, learned)
        tensors: dict[str, Any] = {
            "logprobs": logprobs,
            "old_logprobs": batch.old_logprobs,
            "mask": batch.mask,
            "advantages": batch.advantages,
        }
        if self._probe:
            self._probe.observe_update(**tensors, clip=algorithm.bounds, algorithm=algorithm.name)
        return policy_loss(
            algorithm, **tensors, sampler_logprobs=batch.sampler_logprobs, reference_logprobs=batch.reference_logprobs
        )

    def _step(self) -> float:
        max_norm = self._config.optimizer.max_norm
        if self._probe:
            norm = self._probe.optimizer_step(self._optimizer, max_norm=max_norm).norm
        else:
            norm = float(torch.nn.utils.clip_grad_norm_(self._policy.parameters(), max_norm))
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def _spoil_gradient(self) -> None:
        shards = (_local(value.grad) for value in self._policy.parameters() if value.grad is not None)
        max(shards, key=Tensor.numel).view(-1)[0] = math.nan

    def _all_done(self, done: Tensor) -> bool:
        unfinished = (~done).sum()
        if self._sharded:
            dist.all_reduce(unfinished)
        return not unfinished

    def _reshard(self) -> None:
        # FSDP leaves the root's parameters gathered after a forward pass, expecting a backward one.
        if self._sharded:
            self._policy.reshard()  # type: ignore[operator]


def _local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()  # type: ignore[attr-defined]

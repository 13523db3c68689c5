"""Moves weights from trainer ranks to samplers a bucket at a time, and proves that they arrived."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trainer_agent.rl.config import Config
from trainer_agent.rl.errors import InputError

# Odd constants that spread each weight's bits over 64, so that small changes cannot cancel in the sum.
_MIX = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)
_CHECKSUM_CHUNK = 1 << 22


def checksum(tensors: Iterable[Tensor]) -> int:
    """A sum of hashed values, modulo 2^64.

    It ignores names, order and zero padding, so it survives sharding and vLLM's fusing and transposing.
    """
    total = 0
    for tensor in tensors:
        for chunk in tensor.detach().flatten().split(_CHECKSUM_CHUNK):
            mixed = chunk.float().view(torch.int32).long() * _MIX[0]
            total += int(((mixed ^ (mixed >> 29)) * _MIX[1]).sum())
    return total % 2**64


@torch.no_grad()
def round_to_bits(tensors: Iterable[Tensor], bits: float) -> None:
    """Round matrices in place to a signed grid with one scale for each row, as weight-only quantisation does."""
    for tensor in tensors:
        if tensor.ndim > 1:
            scale = tensor.float().abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
            tensor.copy_((tensor / scale).round() * scale)


def resolve_transfer(config: Config, device: str) -> str:
    transfer = config.sampler.transfer
    if device != "cuda" and transfer in ("nccl", "ipc"):
        raise InputError(f"sampler.transfer = {transfer!r} needs GPUs")
    if transfer != "auto":
        return transfer
    if device == "cuda" and config.sampler.engine == "vllm" and config.cluster.ray is not None:
        return "ipc" if config.cluster.colocate else "nccl"
    return "host"


def whole(tensor: Tensor) -> Tensor:
    """A shard's whole tensor, which every rank must ask for together."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Weights:
    """A model's parameters, gathered one at a time in the sampler's dtype. It can be iterated again and again."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, retained_patterns: Sequence[str] = ()) -> None:
        """The values last sent are retained for parameters whose names contain one of `retained_patterns`."""
        self._model = model
        self.dtype = dtype
        self._retained_patterns = retained_patterns
        self._last_sent: dict[str, Tensor] = {}
        # Set by the partial-sync fault, to some of `retained_patterns`. vLLM refuses an update that omits a
        # parameter, so the matching ones are sent with their previous values.
        self.stale_patterns: list[str] = []

    def parameters(self) -> list[tuple[str, nn.Parameter]]:
        return list(self._model.named_parameters())

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.parameters():
            if any(pattern in name for pattern in self.stale_patterns):
                yield name, self._last_sent[name].to(parameter.device)
                continue
            value = whole(parameter.detach().to(self.dtype))
            if any(pattern in name for pattern in self._retained_patterns):
                self._last_sent[name] = value.to("cpu", copy=True)
            yield name, value


class Link(Protocol):
    """A trainer rank's end of the transfer, as vLLM's `TrainerWeightTransferEngine` has it."""

    def send_weights(self) -> None: ...
    def shutdown(self) -> None: ...


class HostLink:
    """Sends tensors inside the calls themselves: by reference in one process, else through Ray's object store."""

    def __init__(self, weights: Weights, client: Any, bucket_bytes: int, through_host: bool) -> None:
        """Ranks that only help to gather have no `client`."""
        self._weights = weights
        self._client = client
        self._bucket_bytes = bucket_bytes
        self._through_host = through_host
        if client:
            client.init_weight_transfer_engine({})

    def send_weights(self) -> None:
        if not self._client:
            for _ in self._weights:
                pass
            return
        self._client.start_weight_update()
        for bucket in self._buckets():
            self._client.update_weights({"weights": bucket})
        self._client.finish_weight_update()

    def shutdown(self) -> None:
        pass

    def _buckets(self) -> Iterator[list[tuple[str, Tensor]]]:
        bucket: list[tuple[str, Tensor]] = []
        size = 0
        for name, tensor in self._weights:
            if bucket and size + tensor.nbytes > self._bucket_bytes:
                yield bucket
                bucket, size = [], 0
            bucket.append((name, tensor.cpu() if self._through_host else tensor))
            size += tensor.nbytes
        if bucket:
            yield bucket

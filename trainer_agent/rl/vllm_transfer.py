"""Both ends of vLLM's weight-transfer API, and what the trainer asks of vLLM's workers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor
from vllm.distributed.weight_transfer.base import (
    ParamMeta,
    WeightSource,
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory, WeightTransferTrainerFactory

from trainer_agent.rl.config import Config
from trainer_agent.rl.vllm_sampler import HOST_BACKEND
from trainer_agent.rl.weights import Link, Weights, checksum, round_to_bits


@dataclass
class HostInitInfo(WeightTransferInitInfo):
    pass


@dataclass
class HostUpdateInfo(WeightTransferUpdateInfo):
    weights: list[tuple[str, Tensor]]


class HostTransferEngine(WeightTransferEngine):
    """Receives what `HostLink` sends. It is the only transfer that works without GPUs."""

    init_info_cls = HostInitInfo
    update_info_cls = HostUpdateInfo

    def init_transfer_engine(self, init_info: Any) -> None:
        pass

    def start_weight_update(self) -> None:
        from vllm.model_executor.model_loader.reload import start_reload

        start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The base class would then wait for an accelerator, which a CPU does not have.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: Any) -> None:
        self.model.load_weights(update_info.weights)

    def finish_weight_update(self) -> None:
        from vllm.model_executor.model_loader.reload import finish_reload

        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        pass


# Every vLLM worker imports this module for `WorkerExtension`, before it looks its backend up.
WeightTransferEngineFactory.register_engine(HOST_BACKEND, HostTransferEngine)


class WorkerExtension:
    """Mixed into vLLM's worker class."""

    model_runner: Any

    def steadyrun_checksums(self) -> list[int]:
        return [checksum([parameter]) for parameter in self.model_runner.get_model().parameters()]

    def steadyrun_quantise(self, bits: float) -> None:
        round_to_bits(self.model_runner.get_model().parameters(), bits)

    def steadyrun_report_raw_logprobs(self, raw: bool) -> None:
        sampler = self.model_runner.sampler
        # The first of vLLM's two model runners keeps the mode in two places.
        for part in (sampler, getattr(sampler, "topk_topp_sampler", sampler)):
            part.logprobs_mode = "raw_logprobs" if raw else "processed_logprobs"


class Source(WeightSource):
    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    @cached_property
    def metadata(self) -> list[ParamMeta]:
        return [ParamMeta(name, self._weights.dtype, tuple(value.shape)) for name, value in self._weights.parameters()]

    def iter_full(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._weights)


def gpu_link(config: Config, transfer: str, weights: Weights, client: Any, rank: int, bucket_bytes: int) -> Link:
    """vLLM's own sender: a broadcast from rank 0 over NCCL, or CUDA IPC between neighbours on each GPU."""
    source = Source(weights)
    # A packed buffer has to hold the largest parameter.
    largest = max(value.numel() for _, value in weights.parameters()) * weights.dtype.itemsize
    options: dict[str, Any] = {"rank": rank, "packed": True, "packed_buffer_size_bytes": max(bucket_bytes, largest)}
    if transfer == "ipc":
        from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo

        return WeightTransferTrainerFactory.trainer_init(IPCTrainerInitInfo(**options), client=client, source=source)

    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

    from trainer_agent.rl.ray_actors import free_address

    host, port = free_address()
    receivers = config.sampler.tensor_parallel * config.cluster.engines
    info = NCCLTrainerInitInfo(master_address=host, master_port=port, world_size=1 + receivers, **options)
    return WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)

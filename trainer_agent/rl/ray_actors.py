"""What runs inside Ray's worker processes."""

import os
import socket
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
from transformers.utils.logging import disable_progress_bar

from trainer_agent.rl.cluster import init_process_group
from trainer_agent.rl.config import Config
from trainer_agent.rl.learner import Learner
from trainer_agent.rl.sampling import build_sampler


def free_address() -> tuple[str, int]:
    host = ray.util.get_node_ip_address()
    with socket.create_server((host, 0)) as probe:
        return host, probe.getsockname()[1]


class Actor:
    """Holds a learner or a sampler. Building it is a call of its own, so that a failure comes back like any other."""

    target: Any

    def set_default_environment(self, variables: dict[str, str]) -> None:
        """The node's own values take precedence, because interface names can differ between nodes."""
        os.environ.update(variables | dict(os.environ))

    def rendezvous(self, ranks: int) -> tuple[str, int]:
        """Host the store through which the ranks find each other, on this node's address only."""
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0))
        port = listener.getsockname()[1]
        options: dict[str, Any] = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
        self._store = dist.TCPStore(host, port, ranks, **options)
        return host, port

    def build_learner(self, rank: int, config: Config, device: str, guarded: bool, address: tuple[str, int]) -> None:
        disable_progress_bar()
        ranks, timeout = config.cluster.ranks, timedelta(seconds=2 * config.cluster.timeout)
        if device == "cuda":
            # Ray shows each actor only its own GPU.
            torch.cuda.set_device(0)
        init_process_group(device, dist.TCPStore(*address, ranks, timeout=timeout), rank, ranks, timeout)
        self.target = Learner(config, device, guarded, sharded=True)

    def build_sampler(self, config: Config, device: str) -> None:
        disable_progress_bar()
        self.target = build_sampler(config, device)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self.target, method)(*args)


class Samplers:
    """Every sampler as one `VLLMWeightSyncClient`, for the rank that sends weights."""

    def __init__(self, actors: list[Any], tensor_parallel: int) -> None:
        self._actors = actors
        self._tensor_parallel = tensor_parallel

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        # In NCCL's group, each engine's workers follow those of the engine before.
        infos = [dict(init_info) for _ in self._actors]
        if "rank_offset" in init_info:
            for engine, info in enumerate(infos):
                info["rank_offset"] += engine * self._tensor_parallel
        pairs = zip(self._actors, infos, strict=True)
        ray.get([actor.call.remote("init_weight_transfer_engine", info) for actor, info in pairs])

    def shutdown_weight_transfer_engine(self) -> None:
        self._call("shutdown_weight_transfer_engine")

    def start_weight_update(self) -> None:
        self._call("start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._call("update_weights", ray.put(update_info))

    def finish_weight_update(self) -> None:
        self._call("finish_weight_update")

    def _call(self, method: str, *args: Any) -> None:
        ray.get([actor.call.remote(method, *args) for actor in self._actors])

"""Where ranks and samplers run. The loop calls them by name and does not care."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainer_agent.gloo import select_gloo_interface
from trainer_agent.rl.config import Config
from trainer_agent.rl.environment import ray_session
from trainer_agent.rl.errors import InputError
from trainer_agent.rl.learner import Learner
from trainer_agent.rl.sampling import build_sampler


class Cluster(ABC):
    """A call reaches every rank or sampler, and gives their results in order. `each` holds one more, first
    argument for each of them.
    """

    ranks: int
    engines: int
    # Of several processes that run the loop, one does what is to be done once.
    leads = True

    @abstractmethod
    def learners(self, method: str, *args: Any, each: Sequence | None = None) -> list: ...

    @abstractmethod
    def samplers(self, method: str, *args: Any, each: Sequence | None = None) -> list: ...

    @abstractmethod
    def connect(self) -> None:
        """Build the link that carries weights from the ranks to the samplers, or build it again."""

    @abstractmethod
    def wait_for_save(self) -> None:
        """May be called from another thread while training goes on."""

    def checksum(self, *, as_sent: bool = False) -> int:
        return sum(self.learners("checksum", as_sent)) % 2**64

    def once[T](self, work: Callable[[], T]) -> T:
        """Do `work` in one process, and give its result to all that run the loop."""
        return work()


class LocalCluster(Cluster):
    """A rank and a sampler in this process. Under torchrun every process runs the loop with one of each."""

    def __init__(self, config: Config, guarded: bool) -> None:
        device = resolve_device(config, torch.cuda.is_available())
        self._distributed = join_torchrun(config)
        self._rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if self._distributed else (0, 1)
        self.engines, self.leads = self.ranks, self._rank == 0
        if self._distributed and config.sampler.engine == "vllm":
            raise InputError("under torchrun, use sampler.engine = 'transformers'; vLLM with several ranks needs Ray")
        self._learner = Learner(config, device, guarded, sharded=self._distributed)
        self._sampler = build_sampler(config, device)

    def learners(self, method: str, *args: Any, each: Sequence | None = None) -> list:
        return self._gather(self._call(self._learner, method, args, each))

    def samplers(self, method: str, *args: Any, each: Sequence | None = None) -> list:
        return self._gather(self._call(self._sampler, method, args, each))

    def connect(self) -> None:
        self._learner.connect(self._sampler, "host")

    def wait_for_save(self) -> None:
        self._learner.wait_for_save()

    def once[T](self, work: Callable[[], T]) -> T:
        return on_first_rank(work) if self._distributed else work()

    def _call(self, target: Any, method: str, args: tuple, each: Sequence | None) -> Any:
        return getattr(target, method)(*(() if each is None else (each[self._rank],)), *args)

    def _gather(self, result: Any) -> list:
        results = [result] * self.ranks
        if self._distributed:
            dist.all_gather_object(results, result)
        return results


class LearnerSnapshots:
    """The agent's handle on the snapshots that the ranks hold."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def keep(self, folders: Sequence[Path]) -> None:
        self._cluster.learners("keep", [folder.resolve() for folder in folders])

    def pin(self, folder: Path) -> bool:
        return all(self._cluster.learners("pin", folder.resolve()))

    def unpin(self) -> None:
        self._cluster.learners("unpin")


def resolve_device(config: Config, has_gpu: bool) -> str:
    if config.cluster.device == "cuda" and not has_gpu:
        raise InputError("cluster.device is cuda, but there is no GPU")
    return "cuda" if has_gpu and config.cluster.device != "cpu" else "cpu"


def join_torchrun(config: Config) -> bool:
    """Join the process group if torchrun started this process. Call it before building an `Agent`."""
    if not dist.is_torchelastic_launched():
        return False
    if config.cluster.ray is not None:
        raise InputError("cluster.ray starts its own ranks; run it without torchrun")
    if not dist.is_initialized():
        device = resolve_device(config, torch.cuda.is_available())
        if device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        timeout = timedelta(seconds=config.cluster.timeout)
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
        # torchrun's store outlives a restart of its workers.
        prefix = f"steadyrun/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        init_process_group(device, dist.PrefixStore(prefix, store), rank, world_size, timeout)
    return True


def init_process_group(device: str, store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> None:
    # With gloo beside NCCL, Python objects are exchanged without the GPU.
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    with select_gloo_interface(store, rank, world_size, timeout):
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)


def on_first_rank[T](work: Callable[[], T]) -> T:
    box: list[Any] = [work() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box)
    return box[0]


@contextmanager
def start_cluster(config: Config, guarded: bool) -> Iterator[Cluster]:
    if config.cluster.ray is None:
        yield LocalCluster(config, guarded)
        return
    with ray_session(config.cluster.ray, config.cluster.ranks + config.cluster.engines), ExitStack() as stack:
        from trainer_agent.rl.ray_cluster import RayCluster

        yield RayCluster(config, guarded, stack)

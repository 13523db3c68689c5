"""Lets verl's own trainer, workers and FSDP engine run on a CPU. A small sampler stands in for vLLM and the agent loop.

verl imports this in each of its processes, through VERL_USE_EXTERNAL_MODULES.
"""

import gc
import os
import types
from pathlib import Path

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


class Device(types.ModuleType):
    """torch.cpu, with nothing to report about memory."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "get_device_name":
            return lambda *_: "CPU"
        if name == "mem_get_info":
            return lambda *_: (0, 0)
        return getattr(torch.cpu, name, lambda *_, **__: 0)


class Cpu(PlatformCUDA):
    device_name, device_module = "cpu", Device("device")

    def is_available(self):
        return False

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def ray_resource_name(self):
        return "CPU"

    def ray_resource_options(self, num_gpus):
        return {}

    def set_device(self, *_):
        pass

    set_allocator_settings = empty_cache = synchronize = set_device


set_platform(Cpu())

from verl.single_controller.base.worker import Worker  # noqa: E402
from verl.single_controller.ray.base import RayResourcePool, ResourcePoolManager  # noqa: E402
from verl.utils import distributed, import_utils  # noqa: E402
from verl.workers.rollout import base, replica  # noqa: E402


def create_pools(self):
    for name, processes in self.resource_pool_spec.items():
        self.resource_pool_dict[name] = RayResourcePool(processes, use_gpu=False, max_colocate_count=1)


def join_group(timeout_second=None):
    """Through a file, so that nothing listens beyond loopback."""
    if not torch.distributed.is_initialized():
        store = f"file://{os.environ['VERL_TEST_FOLDER']}/group-{os.environ['MASTER_PORT']}"
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=size)


ResourcePoolManager.create_resource_pool = create_pools
distributed.initialize_global_process_group_ray = join_group
Worker._setup_env_cuda_visible_devices = lambda self: None
# verl collects garbage several times a step to free GPU memory, which here takes longer than the step.
gc.collect = lambda generation=2: 0
# verl patches a class that the TRL beside it no longer has.
import_utils.is_trl_available = lambda: False


def weights_file(model_path):
    return Path(model_path).with_name("sampler.pt")


class Rollout(base.BaseRollout):
    """The worker's end of a weight sync."""

    async def update_weights(self, weights, global_steps=None, **_):
        weights = {name: tensor.detach().clone() for name, tensor in weights}
        if torch.distributed.get_rank() == 0:
            file = weights_file(self.model_config.path)
            assert not file.exists(), "weights were sent to a sampler that was awake"
            torch.save((weights, global_steps), file)

    async def resume(self, tags):
        pass

    async def release(self):
        pass


class Replica(replica.RolloutReplica):
    """Like vLLM, it drops its weights when it sleeps."""

    async def launch_servers(self):
        self._server_address = f"replica-{self.replica_rank}"

    async def sleep(self):
        weights_file(self.model_config.path).unlink(missing_ok=True)

    async def abort_all_requests(self, **_):
        pass

    async def resume_generation(self):
        pass


base._ROLLOUT_REGISTRY["cpu", "async"] = f"{__name__}.Rollout"
replica.RolloutReplicaRegistry.register("cpu", lambda: Replica)

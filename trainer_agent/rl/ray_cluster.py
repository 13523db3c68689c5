"""FSDP2 ranks and samplers as Ray actors in one placement group."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from trainer_agent.rl.cluster import Cluster, resolve_device
from trainer_agent.rl.config import Config
from trainer_agent.rl.environment import NO_TELEMETRY, get_forwarded_variables
from trainer_agent.rl.errors import InputError, TrainerError, WorkerError
from trainer_agent.rl.ray_actors import Actor, Samplers
from trainer_agent.rl.weights import resolve_transfer

# Loading a model may take far longer than any step.
MIN_START_SECONDS = 1800


class RayCluster(Cluster):
    def __init__(self, config: Config, guarded: bool, stack: ExitStack) -> None:
        """`stack` takes the actors down when it closes."""
        self._config = config
        self.ranks, self.engines = config.cluster.ranks, config.cluster.engines
        # A cluster that scales on demand may have no GPU yet.
        gpus_may_come = config.cluster.device == "cuda" and config.cluster.ray != "local"
        self._device = resolve_device(config, gpus_may_come or ray.cluster_resources().get("GPU", 0) > 0)
        self._transfer = resolve_transfer(config, self._device)
        self._names: dict[Any, str] = {}
        self._timeout = max(config.cluster.timeout, MIN_START_SECONDS)
        self._learners, self._samplers = self._place(stack)

        # Sent in a call, because Ray's dashboard and state API show a runtime_env, and HF_TOKEN is a secret.
        variables = get_forwarded_variables()
        self._wait("start", {actor: actor.set_default_environment.remote(variables) for actor in self._names})
        first = self._learners[0]
        (address,) = self._wait("start", {first: first.rendezvous.remote(self.ranks)})
        starting = {actor: actor.build_sampler.remote(config, self._device) for actor in self._samplers}
        if config.cluster.colocate:
            # vLLM measures the free memory, so it starts alone.
            self._wait("start", starting)
            self.samplers("sleep")
        for rank, actor in enumerate(self._learners):
            starting[actor] = actor.build_learner.remote(rank, config, self._device, guarded, address)
        self._wait("start", starting)
        self._timeout = config.cluster.timeout

    def learners(self, method: str, *args: Any, each: Sequence | None = None) -> list:
        return self._call(self._learners, method, args, each)

    def samplers(self, method: str, *args: Any, each: Sequence | None = None) -> list:
        return self._call(self._samplers, method, args, each)

    def connect(self) -> None:
        client = Samplers(self._samplers, self._config.sampler.tensor_parallel)
        self.learners("connect", self._transfer, each=[client] + [None] * (self.ranks - 1))

    def wait_for_save(self) -> None:
        saving = {actor: actor.call.options(concurrency_group="saves") for actor in self._learners}
        self._wait("wait_for_save", {actor: call.remote("wait_for_save") for actor, call in saving.items()})

    def _place(self, stack: ExitStack) -> tuple[list, list]:
        config = self._config
        gpu = float(self._device == "cuda")
        if config.cluster.colocate:
            learner = sampler = {"CPU": 1, "GPU": gpu / 2}
            bundles = [{"CPU": 2, "GPU": gpu}] * self.ranks
        else:
            learner, sampler = {"CPU": 1, "GPU": gpu}, {"CPU": 1, "GPU": gpu * config.sampler.tensor_parallel}
            bundles = [learner] * self.ranks + [sampler] * self.engines
        wanted, present = sum(bundle["GPU"] for bundle in bundles), ray.cluster_resources().get("GPU", 0)
        if config.cluster.ray == "local" and wanted > present:
            raise InputError(f"the ranks and engines need {wanted:g} GPUs, and this machine has {present:g}")
        group = ray.util.placement_group(bundles, strategy="PACK")
        stack.callback(ray.util.remove_placement_group, group)
        if not group.wait(self._timeout):
            raise WorkerError(f"Ray found no room for {bundles} in {self._timeout:g} s")

        def start(name: str, bundle: int, needs: dict[str, float], peers: int, **options: Any) -> Any:
            variables = dict(NO_TELEMETRY)
            if not gpu and config.cluster.ray == "local":
                # Ranks and samplers take turns, so each kind may use every core.
                threads = max(1, len(os.sched_getaffinity(0)) // peers)
                variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(threads))
            actor = ray.remote(
                num_cpus=needs["CPU"],
                num_gpus=needs["GPU"],
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
                runtime_env={"env_vars": variables},
                **options,
            )(Actor).remote()
            stack.callback(ray.kill, actor)
            self._names[actor] = name
            return actor

        first_sampler = len(bundles) - self.engines
        # A second thread lets the driver wait for a save while the rank trains on.
        saves = {"saves": 1}
        return (
            [start(f"rank {rank}", rank, learner, self.ranks, concurrency_groups=saves) for rank in range(self.ranks)],
            [start(f"sampler {index}", first_sampler + index, sampler, self.engines) for index in range(self.engines)],
        )

    def _call(self, actors: list, method: str, args: tuple, each: Sequence | None) -> list:
        firsts = [()] * len(actors) if each is None else [(item,) for item in each]
        pairs = zip(actors, firsts, strict=True)
        return self._wait(method, {actor: actor.call.remote(method, *first, *args) for actor, first in pairs})

    def _wait(self, method: str, calls: dict[Any, Any]) -> list:
        """Results in order. The first failure ends the wait, since its peers may be stuck in a collective."""
        deadline = time.monotonic() + self._timeout
        names = {call: self._names[actor] for actor, call in calls.items()}
        results, waiting = {}, list(names)
        while waiting:
            ready, waiting = ray.wait(waiting, timeout=max(0, deadline - time.monotonic()))
            if not ready:
                silent = ", ".join(names[call] for call in waiting)
                raise WorkerError(f"no answer to {method} from {silent} in {self._timeout:g} s (cluster.timeout)")
            try:
                results[ready[0]] = ray.get(ready[0])
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), TrainerError):
                    raise cause from None
                what = "died" if isinstance(error, ray.exceptions.RayActorError) and not cause else "failed"
                raise WorkerError(f"{names[ready[0]]} {what} during {method}: {error}") from error
        return [results[call] for call in names]

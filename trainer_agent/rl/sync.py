"""Keeps the samplers' weights up with the trainer's."""

from trainer_agent.rl.cluster import Cluster
from trainer_agent.rl.config import Config
from trainer_agent.rl.errors import SyncError
from trainer_agent.rl.faults import Effects


class WeightSync:
    def __init__(self, config: Config, cluster: Cluster) -> None:
        self._config = config
        self._cluster = cluster

    def push(self, version: int, effects: Effects, *, verify: bool = False) -> int:
        """Send the weights from after step `version`. Returns the oldest version that a sampler then reports."""
        cluster = self._cluster
        if self._config.cluster.colocate:
            cluster.learners("release_memory")
            cluster.samplers("wake")
        cluster.learners("send_weights", effects)
        cluster.samplers("set_weight_version", str(version))
        if verify:
            self._verify(version)
        if effects.sampler_bits:
            cluster.samplers("quantise", effects.sampler_bits)
        return min(map(int, cluster.samplers("weight_version")))

    def rebuild(self, version: int, effects: Effects) -> None:
        """Open a new link, send everything through it, and prove that it arrived."""
        self._cluster.connect()
        self.push(version, effects, verify=self._config.sampler.verify)

    def rest(self) -> None:
        """Give the samplers' GPU memory to the ranks that share it, until the next `push`."""
        if self._config.cluster.colocate:
            self._cluster.samplers("sleep")

    def _verify(self, version: int) -> None:
        expected = self._cluster.checksum(as_sent=True)
        for engine, found in enumerate(self._cluster.samplers("checksum")):
            if found != expected:
                raise SyncError(
                    f"sampler {engine} does not hold the weights of step {version}: its checksum is {found:016x}, "
                    f"the trainer's {expected:016x}. If the engine changes weights on purpose as it loads them "
                    "(quantisation, or copies of attention heads), set sampler.verify = false"
                )

"""Settings that keep Ray and vLLM quiet, and a local Ray on this machine."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
FORWARDED_PREFIXES = ("GLOO_", "NCCL_", "TORCH_NCCL_")


def get_forwarded_variables() -> dict[str, str]:
    """Return the variables of this process that actors need. A running cluster's workers do not inherit them."""
    return {
        name: value for name, value in os.environ.items() if name.startswith(FORWARDED_PREFIXES) or name == "HF_TOKEN"
    }


@contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def ray_session(address: str, actors: int) -> Iterator[None]:
    """Connect to a cluster, or start one that listens on loopback only and wants a token."""
    local = address == "local"
    with ExitStack() as stack:
        stack.enter_context(environment(NO_TELEMETRY))
        if local:
            closed = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}
            stack.enter_context(environment(closed | LOOPBACK))
        import ray

        if ray.is_initialized():
            # The caller's own connection, which is theirs to close.
            yield
            return
        if local:
            # Ray read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER when it was imported, which may have been before now.
            stack.enter_context(patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False))
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="steadyrun-ray-")))
            with environment(_own_home(home)):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    _node_ip_address="127.0.0.1",
                    num_cpus=max(actors, os.cpu_count() or 1),
                    logging_level="warning",
                )
        else:
            ray.init(address=address, logging_level="warning")
        stack.callback(ray.shutdown)
        yield


# One for the process, because Ray keeps the first token that it reads.
_TOKEN = secrets.token_hex(32)


def _own_home(home: Path) -> dict[str, str]:
    """Even with usage statistics off, Ray asks clouds' metadata addresses where it runs, unless HOME has this file."""
    from huggingface_hub.constants import HF_HOME

    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "HF_HOME": HF_HOME,
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        "PYTHONUSERBASE": site.getuserbase(),
    }

"""A trainer's config and environment as plain data, without its secrets."""

import platform
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from trainer_agent.delivery.client import pack
from trainer_agent.errors import warn

MAX_CONFIG_BYTES = 1 << 20
MAX_DEPTH = 12
PACKAGES = ("torch", "transformers", "vllm", "ray", "trl", "verl", "peft", "deepspeed", "flash_attn", "numpy")

_SECRET_KEY = re.compile(r"(token|secret|passw(or)?d|(api|access|private|secret)[_-]?key|credentials?|authorization)$")
_TOKENIZER_KEY = re.compile(r"(bos|eos|pad|unk|sep|cls|mask|stop)_token$")
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^/\s@]+@")


def describe_config(config: Any) -> dict[str, Any]:
    """Takes mappings, dataclasses, pydantic models and namespaces, nested."""
    plain = {} if config is None else _plain(config, "", MAX_DEPTH)
    if len(pack(plain)) > MAX_CONFIG_BYTES:
        warn(f"the config is larger than {MAX_CONFIG_BYTES >> 20} MiB and is not recorded")
        return {}
    return plain if isinstance(plain, dict) else {"config": plain}


def describe_environment() -> dict[str, str]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in PACKAGES}
    versions = {name: str(version) for name, version in loaded.items() if version}
    return {"host": platform.node(), "python": platform.python_version()} | versions


def _plain(value: Any, key: str, depth: int) -> Any:
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, float):
        return value if value - value == 0 else str(value)
    if depth and (fields := _fields(value)) is not None:
        return {str(name): _plain(item, str(name).lower(), depth - 1) for name, item in fields.items()}
    if depth and isinstance(value, Sequence | set) and not isinstance(value, str | bytes):
        return [_plain(item, key, depth - 1) for item in value]
    if _SECRET_KEY.search(key) and not _TOKENIZER_KEY.search(key):
        return "[hidden]"
    if not depth or type(value).__repr__ is object.__repr__:
        return f"<{type(value).__name__}>"
    return _URL_PASSWORD.sub(r"\1[hidden]@", str(value)).replace("\0", "")


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if hasattr(value, "model_dump"):
        return dict(value)
    if hasattr(value, "__dataclass_fields__"):
        return {name: getattr(value, name, None) for name in value.__dataclass_fields__}
    if type(value).__name__.endswith(("Namespace", "Config")) and hasattr(value, "__dict__"):
        return {name: item for name, item in vars(value).items() if not name.startswith("_")}
    return None

"""A config from a TOML file and KEY=VALUE overrides."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainer_agent.rl.config import Config
from trainer_agent.rl.errors import InputError


def load_config(path: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Prompt and reward files named in the file are found beside it; every other path is the shell's."""
    path = Path(path)
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    if isinstance(data := values.get("data"), dict):
        for key, value in data.items():
            if isinstance(value, str) and (key in ("train", "eval") or (key == "reward" and ".py:" in value)):
                data[key] = str(path.parent / Path(value).expanduser())
    return build_config(values, dict(map(_parse_override, overrides)))


def build_config(values: dict[str, Any], overrides: dict[str, Any]) -> Config:
    """Validate `values` after setting each dotted key of `overrides` in it."""
    for key, value in overrides.items():
        *sections, name = key.split(".")
        table = values
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise InputError(f"cannot set {key}: {section} is not a table")
        table[name] = value
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise InputError("invalid config:\n" + "\n".join(map(_describe, error.errors()))) from None


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise InputError(f"an override is KEY=VALUE, such as optimizer.lr=1e-6, not {override!r}")
    # Pydantic turns text into a number or a flag where a field wants one, so `name=7` stays a name.
    # Only lists, tables, quoted strings and untyped arguments need TOML.
    if not (text.startswith(("[", "{", '"')) or key.startswith(("sampler.vllm.", "data.template_arguments."))):
        return key, text
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key, {"True": True, "False": False}.get(text, text)


def _describe(problem: Any) -> str:
    message = "unknown setting" if problem["type"] == "extra_forbidden" else problem["msg"]
    where = ".".join(map(str, problem["loc"]))
    return "  " + ": ".join(filter(None, [where, message.removeprefix("Value error, ")]))

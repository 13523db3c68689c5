"""The user's private data folder, and the token in it."""

import os
import secrets
from pathlib import Path

from platformdirs import user_data_path

from trainer_agent.files import write_atomically


def home() -> Path:
    return Path(os.environ.get("STEADYRUN_HOME") or user_data_path("steadyrun")).expanduser().absolute()


def make_home() -> Path:
    folder = home()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def find_token(folder: Path) -> str | None:
    if token := os.environ.get("STEADYRUN_TOKEN", "").strip():
        return token
    try:
        return (folder / "token").read_text().strip() or None
    except FileNotFoundError:
        return None


def ensure_token() -> str:
    """The collector's own token, made at first start."""
    folder = make_home()
    token = find_token(folder)
    if token is None:
        token = secrets.token_urlsafe(32)
        write_atomically(folder / "token", f"{token}\n".encode(), mode=0o600)
    return token

"""Running the `steadyrun` command, and other programs, as an operator would."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import httpx
import pytest

from monitor.cli import main
from tests.support import wait_for

ROOT = Path(__file__).parents[2]
STEADYRUN = [sys.executable, "-m", "monitor.cli"]


def steadyrun(*arguments, **environment):
    """In this process, which saves the imports."""
    with (
        patch.object(sys, "argv", ["steadyrun", *map(str, arguments)]),
        patch.dict(os.environ, environment),
        redirect_stdout(StringIO()) as stdout,
        redirect_stderr(StringIO()) as stderr,
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return subprocess.CompletedProcess(arguments, ended.value.code, stdout.getvalue(), stderr.getvalue())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def daemon(command, ready_url, **environment):
    """Runs until the block ends, which begins once `ready_url` answers."""

    def ready():
        assert process.poll() is None, f"{command[0]} has ended"
        try:
            return httpx.get(ready_url, trust_env=False).status_code == 200
        except httpx.TransportError:
            return False

    with subprocess.Popen(list(map(str, command)), env=os.environ | environment) as process:
        try:
            wait_for(ready)
            yield process
        finally:
            process.terminate()


def moved(source, target, **replacements):
    """Copy a shipped file with only the given addresses and paths changed."""
    text = (ROOT / source).read_text()
    for old, new in replacements.items():
        assert old in text, f"{source} no longer has {old}"
        text = text.replace(old, str(new))
    target.write_text(text)
    return target

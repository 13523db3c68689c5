"""What can be checked of the images and the compose file without a Docker engine."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.deploy.support import ROOT

pytestmark = pytest.mark.services

SECRETS = ("STEADYRUN_TOKEN", "POSTGRES_PASSWORD", "GRAFANA_PASSWORD")


def compose(folder, *secrets):
    text = (ROOT / ".env.example").read_text()
    for name in secrets:
        text = text.replace(f"{name}=", f"{name}=secret-{name}")
    (folder / "env").write_text(text)
    program = [found] if (found := shutil.which("docker-compose")) else [shutil.which("docker"), "compose"]
    arguments = ["--env-file", folder / "env", "--profile", "trainer", "config", "--format", "json"]
    return subprocess.run([*program, *arguments], cwd=ROOT, env={}, capture_output=True, text=True)


@pytest.mark.parametrize("unset", SECRETS)
def test_there_is_no_built_in_password(tmp_path, unset):
    result = compose(tmp_path, *set(SECRETS) - {unset})
    assert result.returncode and unset in result.stderr


def test_the_services_fit_the_configs(tmp_path):
    result = compose(tmp_path, *SECRETS)
    assert (result.returncode, result.stderr) == (0, "")
    services = json.loads(result.stdout)["services"]
    published = {name: port["host_ip"] for name, each in services.items() for port in each.get("ports", ())}
    assert published == {"collector": "127.0.0.1", "grafana": "127.0.0.1"}
    for name, service in services.items():
        assert "healthcheck" in service or "build" in service
        assert all(Path(each["source"]).is_dir() for each in service["volumes"] if each["type"] == "bind")
        assert any(each["type"] == "volume" and not each.get("read_only") for each in service["volumes"]), name
    written = {each["target"]: each["source"] for each in services["tokens"]["volumes"]}
    for name in ("prometheus", "alertmanager"):
        (file,) = re.findall(r"credentials_file: (\S+)", (ROOT / f"deploy/{name}/{name}.yml").read_text())
        read = {each["target"]: each["source"] for each in services[name]["volumes"]}
        assert f"--file {file}\n" in services["tokens"]["command"][0]
        assert read[str(Path(file).parent)] == written[str(Path(file).parent)]


def test_what_the_dockerfile_copies_builds_a_whole_wheel(tmp_path):
    lines = re.findall(r"^COPY (.+) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    for name in " ".join(lines).split():
        assert f"!{name}" in (ROOT / ".dockerignore").read_text().splitlines()
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    command = [ROOT / "scripts/uv", "build", "--quiet", "--wheel", "--out-dir", "out", "--python", sys.executable]
    subprocess.run(command, cwd=tmp_path, check=True)
    with zipfile.ZipFile(next((tmp_path / "out").glob("*.whl"))) as wheel:
        assert {"monitor/store/migrations/env.py", "monitor/rules/runbooks/unknown.md"} <= set(wheel.namelist())

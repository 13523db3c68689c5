"""Steadyrun as users get it: installed into a new environment, and run far from the checkout."""

import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest

pytestmark = [pytest.mark.install, pytest.mark.timeout(1500)]

ROOT = Path(__file__).parents[2]
UV = ROOT / "scripts/uv"
NEWEST_PYTHON = "3.15"


def run(directory, *command):
    return subprocess.run(command, cwd=directory, check=True, stdout=subprocess.PIPE, text=True).stdout


def install(directory, requirement):
    constraints = ROOT / "constraints.txt"
    run(directory, UV, "pip", "install", "--quiet", "--python", "venv", "--constraints", constraints, requirement)
    # Caches the bytecode, which the demo's two processes would otherwise both compile.
    run(directory, "venv/bin/python", "-c", "import trainer_agent.rl.loop")


def test_from_a_wheel(tmp_path):
    run(tmp_path, UV, "build", "--quiet", "--out-dir", "dist", "--python", sys.executable, ROOT)
    (wheel,) = tmp_path.glob("dist/*.whl")

    run(tmp_path, sys.executable, "-m", "venv", "venv")
    run(tmp_path, "venv/bin/pip", "install", "--quiet", wheel)
    packages = {each["name"] for each in json.loads(run(tmp_path, "venv/bin/pip", "list", "--format=json"))}
    assert len(packages - {"pip", "setuptools"}) <= 10
    run(tmp_path, "venv/bin/python", "-c", "from trainer_agent import Agent; Agent('x').log({'loss': 1}, step=1)")
    bare = subprocess.run(["venv/bin/steadyrun", "serve"], cwd=tmp_path, capture_output=True, text=True)
    assert "[server] extra" in bare.stderr

    install(tmp_path, f"{wheel}[demo]")
    with subprocess.Popen(
        ["venv/bin/steadyrun", "demo", "--port=0"], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as demo:
        try:
            link = next(line for line in demo.stdout if "stays up" in line).split()[-1]
            with httpx.Client(follow_redirects=True, trust_env=False) as browser:
                page = browser.get(link).raise_for_status()
                (found,) = browser.get(page.url.join("/api/v1/runs")).json()["runs"]
                commands = browser.get(page.url.join(f"/api/v1/runs/{found['id']}/commands")).json()["commands"]
                scores = browser.get(page.url.join(f"/api/v1/runs/{found['id']}/series?name=eval/score")).json()
        finally:
            demo.terminate()
    assert demo.returncode == 0
    assert found["state"] == "finished"
    assert scores["values"][-1] > 0.6
    assert [(each["action"], each["state"]) for each in commands] == [("rollback", "done")]

    (tmp_path / "log.jsonl").write_text(
        "".join(f'{{"step": {n}, "grad_norm": {"NaN" if n == 30 else 1}}}\n' for n in range(40))
    )
    subprocess.run(["venv/bin/steadyrun", "analyze", "log.jsonl", "--html", "report.html"], cwd=tmp_path)
    assert "non-finite" in (tmp_path / "report.html").read_text().lower()


def test_from_a_git_url_on_the_newest_python(tmp_path):
    run(tmp_path, ROOT / "scripts/create-venv", "venv", NEWEST_PYTHON)
    install(tmp_path, f"steadyrun[demo] @ git+file://localhost{quote(str(ROOT))}")
    result = json.loads(
        run(tmp_path, "venv/bin/steadyrun", "demo", "--json", "--port=0", "--steps=80").splitlines()[-1]
    )
    assert result["restored_step"] < result["fault_step"]
    assert result["final_score"] >= result["unguarded_final_score"] + 0.25

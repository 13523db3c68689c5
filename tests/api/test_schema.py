"""Schemathesis on the whole API: no server error, and every answer as the OpenAPI document describes it."""

import json
import math
import subprocess
import sys

import pytest

from tests.support import TOKEN, Sender, setup_record, step_record
from trainer_agent.protocol import HISTOGRAM_SIZE

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]
# Where real values go, so that requests get past "no such run".
PLACES = {
    "runs": ["path.run_id", "body.alerts[*].labels.run_id"],
    "checkpoints": ["path.checkpoint_id", "body.checkpoint_id"],
    "incidents": ["path.incident_id"],
    "names": ["query.name"],
    "attempts": ["query.attempt", "body.attempt"],
}
# Only bytes are tried as a batch here. test_wire.py makes ones that have its shape.
HOOKS = """import schemathesis
schemathesis.serializer.alias("application/msgpack", "application/octet-stream")
"""


def broken_run(collector, run_id):
    """Two attempts, the second with exploding and then non-finite gradients."""
    extras = {"histograms": {"policy/token": [1] * HISTOGRAM_SIZE}, "details": {"worst_sequences": [{"gap": math.inf}]}}
    first = Sender(collector, run_id)
    saved = [first.checkpoint(step, "periodic" if step else "start") | {"id": f"c{step}"} for step in (0, 10, 20, 30)]
    steps = [step_record(step, {"grad_norm": 1.0 + step % 3 / 10, "learning_rate": 1e-6}) for step in range(1, 40)]
    first.send(setup_record(), *steps, *saved)
    second = Sender(collector, run_id, branch_step=30, parent_id=first.attempt_id, checkpoint_id="c30")
    steps = [step_record(step, {"grad_norm": [1e4, math.nan, math.inf]}, **extras) for step in range(36, 50)]
    second.send(setup_record(on_critical="alert", config={"limit": math.inf}), *steps)
    return second


def config(real):
    tables = [f"[dictionaries.{name}]\nvalues = {json.dumps(values)}" for name, values in real.items()]
    bound = [f'"{at}" = {{ dictionary = "{name}", probability = 0.85 }}' for name in PLACES for at in PLACES[name]]
    return "\n".join(['hooks = "hooks"', *tables, "[parameters]", *bound])


@pytest.mark.parametrize(
    ("phases", "examples"), [("fuzzing", 10), pytest.param("coverage,fuzzing", 40, marks=pytest.mark.chaos)]
)
def test_no_request_is_a_server_error_and_every_answer_is_as_described(collector, tmp_path, phases, examples):
    broken_run(collector, "live")
    real = {"runs": ["live"], "checkpoints": ["c0", "c10", "c30"], "names": ["grad_norm"], "attempts": [2]}
    real["incidents"] = [each["id"] for each in collector.get("live", "incidents")]
    (tmp_path / "schemathesis.toml").write_text(config(real))
    (tmp_path / "hooks.py").write_text(HOOKS)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{collector.url}/openapi.json", "--no-color"]
    command += ["--header", f"Authorization: Bearer {TOKEN}", "--checks", ",".join(CHECKS), "--phases", phases]
    command += ["--max-examples", str(examples), "--seed", "1", "--generation-database", "none", "--no-shrink"]
    command += ["--suppress-health-check", "all", "--generation-with-security-parameters", "false"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    # It got past the refusals.
    assert {"command", "checkpoint", "incident_noted", "rules"} <= {
        each["kind"] for each in collector.get("live", "events", limit=1000) if each["actor"]
    }

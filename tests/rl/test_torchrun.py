import os
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from trainer_agent.rl.loop import train

pytestmark = pytest.mark.slow

SCRIPT = """
import sys
from trainer_agent.rl.config import Config
from trainer_agent.rl.loop import train

result = train(Config.model_validate_json(sys.argv[1]))
sys.stdout.write(f"result {result.score} {result.history[-1].grad_norms[-1]} {result.exported}\\n")
"""


def torchrun(tmp_path, script, *arguments):
    (tmp_path / "script.py").write_text(script)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", tmp_path / "script.py", *arguments]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(launch, capture_output=True, text=True, env=variables, timeout=280)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_two_ranks_make_the_same_updates_as_one(make_config, tiny_model, tmp_path):
    # 21 sequences in 3 updates, one to a micro-batch: the ranks' shares are uneven, and one is left with none.
    settings = {"rollout.prompts": 7, "rollout.group_size": 3, "optimizer.micro_batch_tokens": 11, "steps": 2}
    settings |= {"algorithm": {"name": "cispo", "updates": 3, "kl_coefficient": 0.1}, "optimizer.eps": 1e-4}
    config = make_config(settings | {"export": True, "evaluation.every": 1, "evaluation.problems": 33})
    one = train(config)
    results = re.findall(r"result (\S+) (\S+) (\S+)", torchrun(tmp_path, SCRIPT, config.model_dump_json()))
    assert len(results) == 2
    assert results[0] == results[1]
    score, norm, folder = results[0]
    torch.testing.assert_close(
        [float(score), float(norm)], [one.score, one.history[-1].grad_norms[-1]], rtol=1e-4, atol=0
    )
    before, alone, together = (load_file(f"{path}/model.safetensors") for path in (tiny_model, one.exported, folder))
    assert max((alone[name] - before[name]).abs().max() for name in before) > 3e-4
    torch.testing.assert_close(together, alone, atol=1e-6, rtol=0)


GUARDED_SCRIPT = """
import sys
from trainer_agent.rl.config import Config
from trainer_agent.rl.loop import build_agent, train

config = Config.model_validate_json(sys.argv[1])
with build_agent(config) as agent:
    guarded = train(config, agent=agent)
healthy = train(config.model_copy(update={"faults": []}))
sys.stdout.write(f"result {len(agent.rollbacks)} {guarded.checksum == healthy.checksum}\\n")
"""


def test_two_bfloat16_ranks_are_rescued_from_a_stale_sampler(make_config, collector, tmp_path):
    settings = {"steps": 50, "model.precision": "bfloat16", "model.fp32_head": True, "rollout.prompts": 16}
    settings |= {"model.activation_checkpointing": True, "model.logprob_chunk": 32}
    config = make_config(settings | {"faults": [{"kind": "stale-sampler", "step": 35}]})
    assert torchrun(tmp_path, GUARDED_SCRIPT, config.model_dump_json()).count("result 1 True") == 2
    (run,) = collector.get("")["runs"]
    assert max(collector.series(run["id"], "token_mult_prob_error")["values"]) < 1.05
    assert collector.series(run["id"], "tokens")["values"][0] == pytest.approx(16 * 8 * 4, rel=0.02)

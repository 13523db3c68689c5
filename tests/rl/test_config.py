import re
from pathlib import Path

import pytest

from trainer_agent.rl.config_file import load_config
from trainer_agent.rl.errors import InputError
from trainer_agent.rl.rewards import load_reward

EXAMPLES = sorted(path for path in (Path(__file__).parents[2] / "examples").glob("*.toml") if path.name != "rules.toml")
MINIMAL = 'output = "out"\nsteps = 3\n[model]\npath = "m"\n[data]\ntrain = "données.jsonl"\n'


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text(MINIMAL, encoding="utf-8")
    return path


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_every_example_loads_with_its_files(path):
    config = load_config(path)
    assert config.model.tiny or config.data.train.exists()
    assert callable(load_reward(config.data.reward))


def test_the_trainer_config_in_the_env_example_loads():
    root = Path(__file__).parents[2]
    name, *overrides = re.search("TRAINER_CONFIG='(.*)'", (root / ".env.example").read_text())[1].split()
    assert load_config(root / "examples" / name, overrides).cluster.ranks == 2


def test_prompts_are_found_beside_the_file_and_overrides_in_the_shell(file):
    config = load_config(file, ["data.eval=held.jsonl"])
    assert (config.data.train, config.data.eval) == (file.parent / "données.jsonl", Path("held.jsonl"))


def test_a_tilde_is_the_home_folder_in_every_path(file):
    config = load_config(file, ["output=~/out", "model.path=~/m", "data.train=~/a", "data.eval=~/b"])
    paths = [config.output, Path(config.model.path), config.data.train, config.data.eval]
    assert {path.parent for path in paths} == {Path.home()}


def test_overrides_take_each_fields_type(file):
    overrides = ["name=7", "optimizer.lr = 3e-5", "optimizer.betas=[0.8, 0.9]", "export=False"]
    overrides += ["sampler.vllm.max_num_seqs=4", "sampler.vllm.quantization=fp8", 'faults=[{kind="lr-spike", step=2}]']
    config = load_config(file, overrides)
    assert (config.name, config.optimizer.lr, config.optimizer.betas, config.export) == ("7", 3e-5, (0.8, 0.9), False)
    assert config.sampler.vllm == {"max_num_seqs": 4, "quantization": "fp8"}
    assert config.faults[0].kind == "lr-spike"


def test_presets_fill_in_only_what_is_not_set(file):
    config = load_config(file, ["algorithm.name=dapo", "algorithm.clip_low=0.1", "optimizer.preset=minimax-m1"])
    assert config.algorithm.bounds == (0.9, 1.28)
    assert (config.algorithm.average, config.algorithm.sampling_rounds) == ("token", 10)
    assert (config.optimizer.betas, config.optimizer.eps) == ((0.9, 0.95), 1e-15)


def test_a_file_saved_on_windows_is_the_same(file):
    clean = load_config(file)
    file.write_bytes(MINIMAL.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_config(file) == clean
    file.write_bytes(MINIMAL.encode("utf-16"))
    with pytest.raises(InputError, match="not UTF-8"):
        load_config(file)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lrr=1", "optimizer.lrr: unknown setting"),
        ("optimizer.lr=nan", "optimizer.lr: .*finite"),
        ("steps.more=1", "steps is not a table"),
        ("steps", "KEY=VALUE"),
        ("algorithm.name=ppo", "algorithm.name: .*'grpo'"),
        ("algorithm.unified_mask=[0.2, 0.2]", "belongs to cispo"),
        ("algorithm.updates=65", "more than the rollout"),
        ("cluster.ranks=2", "need cluster.ray"),
        ("sampler.transfer=nccl", "need vllm and cluster.ray"),
    ],
)
def test_a_mistake_is_named(file, override, message):
    with pytest.raises(InputError, match=message):
        load_config(file, [override])


def test_all_mistakes_come_together(file):
    with pytest.raises(InputError, match=r"(?s)steps: .*rollout\.group_size: "):
        load_config(file, ["steps=0", "rollout.group_size=1"])

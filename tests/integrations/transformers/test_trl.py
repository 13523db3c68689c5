import datasets
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from tests.integrations.transformers.trainers import (
    PROBLEMS,
    QUIET,
    grpo,
    guarded,
    history,
    recorded,
    roll_back,
    series,
    weights,
)

pytestmark = pytest.mark.timeout(180)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_iterations": 2},
        slow({"peft": True, "beta": 0.1}),
        slow({"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 3}),
        slow({"use_adaptive_entropy": True, "entropy_coef": 0.01, "entropy_target": 5.0}),
        slow({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "steps_per_generation": 4}),
        slow({"kind": trl.RLOOTrainer, "num_iterations": 2}),
    ],
)
def test_a_rollback_replays_the_unguarded_run(collector, model_path, tmp_path, settings):
    plain = grpo(model_path, tmp_path / "plain", **settings)
    plain.train()
    # With two updates to a rollout, step 11 leaves a half-used one in the buffer.
    trainer = roll_back(guarded(grpo(model_path, tmp_path / "out", **settings), every=2), collector, 11, 2)
    trainer.train()
    assert trainer.record.ran == plain.record.ran[:11] + plain.record.ran[2:]
    assert history(trainer) == history(plain)


@pytest.mark.slow
def test_restore_points_and_skips_keep_to_whole_rollouts(collector, model_path, tmp_path):
    trainer = guarded(grpo(model_path, tmp_path, num_iterations=2, shuffle_dataset=False), every=3)
    asked, score = [], trainer.reward_funcs[0]
    trainer.reward_funcs[0] = lambda prompts, **rest: asked.append(prompts[0]) or score(**rest)
    roll_back(trainer, collector, 7, 0, {"skip_data": 3}).train()
    saved = collector.get(trainer.steadyrun.agent.run_id, "checkpoints")
    assert {each["step"] for each in saved if each["kind"] == "periodic"} == {4, 8, 12}
    assert asked == [PROBLEMS[index]["prompt"] for index in (0, 2, 4, 6, 4, 6, 0, 2, 4, 6)]


class Offset(trl.GRPOTrainer):
    """Has sampler logprobs that are lower than the trainer's by 0.001 times the step."""

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"sampling_per_token_logps": batch["old_per_token_logps"] - 0.001 * (self.state.global_step + 1)}


@pytest.mark.parametrize(
    ("settings", "ours", "theirs"),
    [
        ({"epsilon": 0.02}, "policy/clip_fraction", "clip_ratio/region_mean"),
        slow({"epsilon": 0.02, "importance_sampling_level": "sequence"}, "policy/bound_high", None),
        slow({"loss_type": "cispo", "epsilon_high": 1.02}, "policy/bound_high", None),
    ],
)
def test_signals_agree_with_trls_own(collector, model_path, tmp_path, settings, ours, theirs):
    settings = settings | {"num_iterations": 2, "max_steps": 4, "kind": Offset}
    plain = grpo(model_path, tmp_path / "plain", logging_steps=1, **settings)
    plain.train()
    trainer = guarded(grpo(model_path, tmp_path / "out", logging_steps=3, **settings))
    trainer.train()

    rows = history(plain)[:4]
    assert series(collector, trainer, ours) == pytest.approx([row[theirs] if theirs else 1.02 for row in rows])
    assert series(collector, trainer, "policy/clip_fraction")[1] > 0
    for name in ("reward", "entropy", "frac_reward_zero_std", "grad_norm"):
        assert series(collector, trainer, name) == pytest.approx([row[name] for row in rows if name in row])
    run_id = trainer.steadyrun.agent.run_id
    gaps = collector.series(run_id, "mismatch/abs_mean")
    assert (gaps["steps"], gaps["values"]) == ([1, 3], pytest.approx([0.001, 0.003], rel=0.01))
    for name in ("policy/token", "policy/sequence", "mismatch/token", "mismatch/sequence"):
        assert sum(map(sum, collector.get(run_id, "histograms", name=name)[0]["counts"])) > 0


@pytest.mark.parametrize("name", ["SFT", slow("DPO")])
def test_trls_offline_trainers(collector, model_path, tmp_path, name):
    def build(folder):
        set_seed(0)
        answers = {"SFT": lambda text: {"completion": text}, "DPO": lambda text: {"chosen": text, "rejected": "0"}}
        rows = [{"prompt": each["prompt"]} | answers[name](each["answer"]) for each in PROBLEMS[:40]]
        settings = {"max_steps": 11, "logging_steps": 3, "save_strategy": "no", "learning_rate": 1e-3}
        trainer = getattr(trl, f"{name}Trainer")(
            model=AutoModelForCausalLM.from_pretrained(model_path),
            args=getattr(trl, f"{name}Config")(str(tmp_path / folder), **QUIET | settings),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=AutoTokenizer.from_pretrained(model_path),
        )
        return recorded(trainer)

    plain = build("plain")
    plain.train()
    trainer = roll_back(guarded(build("out")), collector, 10, 4)
    trainer.train()
    assert len(trainer.record.ran) == 17
    assert torch.equal(weights(trainer.model), weights(plain.model))
    assert history(trainer) == history(plain)

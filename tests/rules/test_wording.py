import pytest

from monitor.rules.wording import advise, framework_of


@pytest.mark.parametrize(
    ("keys", "framework", "setting"),
    [
        (["actor/grad_norm", "critic/score/mean"], "verl", "actor.optim.lr"),
        (["train/gen_kl_error", "train/critic/loss"], "NeMo-RL", "policy.optimizer.kwargs.lr"),
        (["Loss", "Generation KL Error"], "NeMo-RL", "policy.optimizer.kwargs.lr"),
        (["actor_grad_norm", "ppo_clip_ratio"], "OpenRLHF", "--actor.adam.lr"),
        (["completions/mean_length", "train_speed(s/it)"], "ms-swift", "--learning_rate"),
        (["completions/mean_length", "train/epoch"], "TRL", "epsilon_high"),
        (["lm loss", "grad norm"], "Megatron", "--clip-grad"),
    ],
)
def test_advice_names_the_settings_of_the_framework_that_logged_the_keys(keys, framework, setting):
    advice = advise("optimization", framework_of(keys))
    assert f"In {framework}," in advice and setting in advice

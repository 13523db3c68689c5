"""NeMo-RL's own GRPO loop, loss, logger and checkpoints on a CPU, around a table of logits as policy and sampler.

Run as a module, it takes the folder, then the step from which a sampler that was never restarted goes stale.
"""

# ruff: noqa: E402
import os
import re
import sys
import time
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

# Nothing here may start Ray or reach a tracker.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
for tracker in ("mlflow", "swanlab", "wandb"):
    sys.modules.setdefault(tracker, MagicMock(__spec__=ModuleSpec(tracker, None)))

import nemo_rl
import torch
from nemo_rl.algorithms import grpo
from nemo_rl.algorithms.loss import ClippedPGLossFn
from nemo_rl.algorithms.loss.wrapper import SequencePackingLossWrapper
from nemo_rl.data.collate_fn import rl_collate_fn
from nemo_rl.data.utils import load_dataloader_state
from nemo_rl.environments.interfaces import EnvironmentReturn
from nemo_rl.experience import rollouts
from nemo_rl.utils.checkpoint import CheckpointManager
from nemo_rl.utils.config import load_config, parse_hydra_overrides, register_omegaconf_resolvers
from nemo_rl.utils.logger import Logger
from omegaconf import OmegaConf
from ray import cloudpickle
from torchdata.stateful_dataloader import StatefulDataLoader

VOCABULARY, LENGTH, UPDATES = 16, 8, 2
MANUAL = Path(__file__).parents[3] / "docs/nemo-rl.md"
SETTINGS = """
grpo.num_prompts_per_step=4 grpo.num_generations_per_prompt=4 grpo.val_period=0 grpo.max_num_epochs=100
logger.monitor_gpus=false logger.tensorboard_enabled=false loss_fn.reference_policy_kl_penalty=0
++grpo.skip_reference_policy_logprobs_calculation=true policy.make_sequence_length_divisible_by=1
policy.generation.vllm_cfg.enable_vllm_metrics_logger=false
checkpointing.metric_name=null checkpointing.keep_top_k=1 checkpointing.save_period=10
"""


class Quiet:
    """Takes the calls that only move things between devices."""

    def __getattr__(self, name):
        if name.startswith(("prepare_", "offload_", "finish_", "clear_", "finalize_", "get_logger_")):
            return lambda *_, **__: {}
        raise AttributeError(name)


class Policy(Quiet):
    """Treats the loss as NeMo-RL's workers do: pickled, packed, and its metrics divided and pickled back."""

    def __init__(self):
        self.logits = torch.zeros(VOCABULARY, VOCABULARY, requires_grad=True)
        self.optimizer = torch.optim.SGD([self.logits], lr=0.5)

    def get_logprobs(self, data, **_):
        logprobs = _logprobs(self.logits.detach()[data["input_ids"]], data)[0]["next_token_logprobs"]
        return {"logprobs": torch.nn.functional.pad(logprobs, (1, 0))}

    def train(self, data, loss_fn, **_):
        loss_fn, metrics, losses = cloudpickle.loads(cloudpickle.dumps(loss_fn)), {}, []
        size = data.size // UPDATES
        for batch in (data.slice(at, at + size) for at in range(0, data.size, size)):
            tokens, width = batch["token_mask"][:, 1:].sum(), batch["input_ids"].shape[1]
            packed = SequencePackingLossWrapper(loss_fn, _logprobs, torch.arange(size + 1) * width)
            loss, found = packed(self.logits[batch["input_ids"].reshape(1, -1)], batch, torch.tensor(size), tokens)
            self.optimizer.zero_grad()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(self.logits, 1.0)
            self.optimizer.step()
            losses.append(loss.item() / UPDATES)
            found = {key: value if "_min" in key or "_max" in key else value / UPDATES for key, value in found.items()}
            for key, value in (found | {"global_valid_toks": tokens.item()}).items():
                metrics.setdefault(key, []).append(value)
        metrics = cloudpickle.loads(cloudpickle.dumps(metrics))
        return {"loss": torch.tensor(losses), "grad_norm": norm.reshape(1), "all_mb_metrics": metrics}

    def save_checkpoint(self, weights_path, optimizer_path, **_):
        for folder, state in [(weights_path, self.logits), (optimizer_path, self.optimizer.state_dict())]:
            Path(folder).mkdir(parents=True)
            torch.save(state, Path(folder, "state.pt"))


def _logprobs(logits, data, **_):
    chosen = logits[:, :-1].log_softmax(-1).gather(-1, data["input_ids"][:, 1:, None])
    return {"next_token_logprobs": chosen.squeeze(-1)}, data


class Sampler(Quiet):
    """`prompts` has each step's."""

    def __init__(self, policy, step, before_step):
        self.policy, self.step, self.before_step, self.prompts = policy, step, before_step, {}
        self.weight_synchronizer = SimpleNamespace(is_stale=True, sync_weights=self.sync)

    def sync(self, **_):
        self.logits = self.policy.logits.detach().clone()

    def generate(self, data, **_):
        self.step += 1
        self.before_step(self)
        ids, generator = data["input_ids"], torch.Generator().manual_seed(self.step)
        self.prompts[self.step] = ids[::4].tolist()
        logits = self.logits + 0.02 * torch.randn(self.logits.shape, generator=generator)
        logprobs = torch.zeros(ids.shape)
        for _ in range(LENGTH):
            scores = logits[ids[:, -1]].log_softmax(-1)
            tokens = torch.multinomial(scores.exp(), 1, generator=generator)
            ids, logprobs = torch.cat([ids, tokens], 1), torch.cat([logprobs, scores.gather(1, tokens)], 1)
        lengths = torch.full([len(ids)], LENGTH)
        return {"output_ids": ids, "logprobs": logprobs, "generation_lengths": lengths} | {
            "unpadded_sequence_lengths": lengths + 2
        }


class Tokenizer:
    pad_token_id = 0

    def batch_decode(self, sequences, **_):
        return ["" for _ in sequences]

    def __call__(self, *_, **__):
        return SimpleNamespace(input_ids=torch.zeros(1, 0))


def rewards(batch, _environments):
    scores = torch.stack([(log[-1]["token_ids"] < VOCABULARY // 2).float().mean() for log in batch["message_log"]])
    nothing, seen = [None] * len(scores), [{"role": "environment", "content": ""}] * len(scores)
    return EnvironmentReturn(seen, nothing, nothing, scores, torch.ones(len(scores)), nothing)


def datum(index):
    message = {"role": "user", "content": "", "token_ids": torch.tensor(divmod(index, VOCABULARY))}
    return {"message_log": [message], "length": 2, "loss_multiplier": 1.0, "extra_env_info": {}, "idx": index}


def setup(folder, steps, *overrides, before_step=lambda sampler: None):
    """What NeMo-RL's `setup` returns, under the names that its example script gives them."""
    register_omegaconf_resolvers()
    config = load_config(Path(nemo_rl.__file__).parents[1] / "examples/configs/grpo_math_1B.yaml")
    own = [
        f"checkpointing.checkpoint_dir={folder}/saves",
        f"logger.log_dir={folder}/logs",
        f"grpo.max_num_steps={steps}",
    ]
    config = parse_hydra_overrides(config, [*SETTINGS.split(), *own, *overrides])
    config = grpo.MasterConfig(**OmegaConf.to_container(config, resolve=True))
    checkpointer, policy = CheckpointManager(config.checkpointing), Policy()
    dataloader = StatefulDataLoader(list(map(datum, range(100))), 4, collate_fn=rl_collate_fn)
    if last := checkpointer.get_latest_checkpoint_path():
        policy.logits.data = torch.load(Path(last, "policy/weights/state.pt")).data
        load_dataloader_state(dataloader, last, config.data)
    state = grpo._get_grpo_save_state(checkpointer.load_training_info(last))
    names = {"policy": policy, "policy_generation": Sampler(policy, state.total_steps, before_step)}
    names |= {"dataloader": dataloader, "val_dataloader": None, "tokenizer": Tokenizer()}
    names |= {"loss_fn": ClippedPGLossFn(config.loss_fn), "task_to_env": {}, "val_task_to_env": None}
    names |= {"logger": Logger(config.logger), "checkpointer": checkpointer, "grpo_state": state}
    return SimpleNamespace(**names, master_config=config)


def train(job, *, guarded=True):
    """Guarded, it runs the manual's snippet."""
    with (
        patch.object(rollouts, "calculate_rewards", rewards),
        patch.object(grpo, "MemoryTracker"),  # It asks Ray.
        patch.object(Logger, "log_plot_token_mult_prob_error"),
    ):
        if guarded:
            snippet = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
            exec(snippet, vars(job) | {"trainer": grpo.grpo_train})
        else:
            grpo.grpo_train(*vars(job).values())
    return job


if __name__ == "__main__":
    folder, fault = sys.argv[1], int(sys.argv[2])

    def before_step(sampler):
        if sampler.step >= fault and not resumed:
            sampler.logits = sampler.logits + torch.arange(VOCABULARY) / 4
            # A step takes milliseconds here, and the rollback should come before the end.
            time.sleep(0.3)

    job = setup(folder, 60, before_step=before_step)
    resumed = job.grpo_state.total_steps
    train(job)
    print("resumed from", resumed, "with prompts", job.policy_generation.prompts[resumed + 1])

"""A tiny GRPO job for verl's own task runner: say tokens from the lower half of the vocabulary."""

import contextlib
import random
from unittest.mock import patch

import pandas
import ray
import torch
import transfer_queue as tq
from hydra import compose, initialize_config_module
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config
from verl.trainer.main_ppo import TaskRunnerV1
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from tests.integrations.verl.cpu import weights_file

VOCABULARY, LENGTH = 32, 8

SETTINGS = """
algorithm.adv_estimator=grpo data.train_batch_size=4 data.dataloader_num_workers=0 data.filter_overlong_prompts=false
data.seed=1 data.val_max_samples=4 reward.num_workers=0 transfer_queue.backend.SimpleStorage.num_data_storage_units=1
trainer.n_gpus_per_node=1 trainer.device=cpu trainer.logger=[console] trainer.val_before_train=false

@.model.use_remove_padding=false @.model.use_fused_kernels=false @.model.enable_gradient_checkpointing=false
+@.model.override_config.attn_implementation=eager
@.actor.strategy=fsdp2 @.actor.ppo_mini_batch_size=2 @.actor.ppo_micro_batch_size_per_gpu=4 @.actor.optim.lr=1e-3
@.actor.use_torch_compile=false @.actor.fsdp_config.use_torch_compile=false @.actor.optim.clip_grad=0.9
@.rollout.name=cpu @.rollout.n=4 @.rollout.tensor_model_parallel_size=1 @.rollout.log_prob_micro_batch_size_per_gpu=8
+@.rollout.agent.agent_loop_manager_class=tests.integrations.verl.training.Sampler
""".replace("@", "actor_rollout_ref")


def prepare(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen2Config(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1").save_pretrained(folder / "model")
    row = {"data_source": "toy", "prompt": [{"role": "user", "content": "2"}], "reward_model": {"ground_truth": ""}}
    pandas.DataFrame([row | {"extra_info": {"index": index}} for index in range(400)]).to_parquet(
        folder / "data.parquet"
    )


def configure(shared, output, *overrides):
    paths = [f"data.{split}_files={shared}/data.parquet" for split in ("train", "val")]
    paths += [f"actor_rollout_ref.model.path={shared}/model", f"trainer.default_local_dir={output}"]
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", [*SETTINGS.split(), *paths, *overrides])


class Sampler:
    """Samples with the weights that verl last sent it. `batches` has each step's prompts and weights as they were."""

    before_step = None
    batches = None

    @classmethod
    def create(cls, config, **_):
        sampler = cls()
        sampler.path, sampler.n = config.actor_rollout_ref.model.path, config.actor_rollout_ref.rollout.n
        sampler.model = AutoModelForCausalLM.from_pretrained(sampler.path).eval()
        return sampler

    @torch.no_grad()
    def generate_sequences(self, prompts):
        step, indices = prompts["global_steps"], [int(index) for index in prompts["index"]]
        partition = "val" if "validate" in prompts else "train"
        weights, version = torch.load(weights_file(self.path))
        self.model.load_state_dict(weights)
        if partition == "train":
            self.batches.append((step, indices, sum(float(each.double().abs().sum()) for each in weights.values())))
            type(self).before_step(step, self.model)
        n = self.n if partition == "train" else 1
        ids = torch.tensor([[2 + index % 30, 2 + index // 30] for index in indices]).repeat_interleave(n, 0)
        generator, logprobs = torch.Generator().manual_seed(step), []
        for _ in range(LENGTH):
            scores = self.model(ids).logits[:, -1].log_softmax(-1)
            tokens = torch.multinomial(scores.exp(), 1, generator=generator)
            ids = torch.cat([ids, tokens], 1)
            logprobs.append(scores.gather(1, tokens))
        uids, keys, rows, tags = list(prompts["uid"]), [], [], []
        for at, (sequence, sampled) in enumerate(zip(ids, torch.cat(logprobs, 1), strict=True)):
            length = LENGTH - at % 3
            keys.append(f"{uids[at // n]}_{at % n}_0")
            rows.append(_trajectory(sequence[: 2 + length], sampled[:length], uids[at // n]))
            versions = {"global_steps": step, "min_global_steps": version, "max_global_steps": version}
            tags.append(
                {"status": "success", "prompt_len": 2, "response_len": length, "seq_len": 2 + length} | versions
            )
        tq.kv_batch_put(keys=keys, partition_id=partition, fields=list_of_dict_to_tensordict(rows), tags=tags)
        tq.kv_batch_put(keys=uids, partition_id=partition, tags=[{"status": "finished"} for _ in uids])


class Loader:
    """A custom dataloader with `batch_count` batches, and no state."""

    closed_count = 0

    def __init__(self, batch_count, _batch_size, _collate_fn, **_):
        self.batch_count, self.batch_size, self.collate, self.index = batch_count, _batch_size, _collate_fn, 0

    def __iter__(self):
        while self.index < self.batch_count:
            self.index += 1
            indices = range((self.index - 1) * self.batch_size, self.index * self.batch_size)
            row = {"raw_prompt": [{"role": "user", "content": "2"}], "data_source": "toy", "dummy": torch.zeros(1)}
            yield self.collate([row | {"index": index, "reward_model": {"ground_truth": ""}} for index in indices])

    def close(self):
        Loader.closed_count += 1


class StatefulLoader(Loader):
    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.index = state["index"]


class Callback:
    """A user's own checkpoint callback."""

    steps = []

    def __init__(self, config):
        pass

    def on_save(self, global_step, **_):
        self.steps.append(global_step)


def _trajectory(ids, logprobs, uid):
    response, scores = ids[2:], torch.zeros(len(logprobs))
    scores[-1] = (response < VOCABULARY // 2).float().mean()
    mask = torch.ones_like(response)
    tensors = {"prompts": ids[:2], "responses": response, "input_ids": ids, "position_ids": torch.arange(len(ids))}
    tensors |= {"response_mask": mask, "loss_mask": mask, "rollout_log_probs": logprobs, "rm_scores": scores}
    return tensors | {"uid": uid, "num_turns": 2, "data_source": "toy", "reward_model": {}, "extra_fields": {}}


def train(config, before_step=lambda step, model: None):
    """verl's task runner, in this process. Returns what the sampler saw."""
    # verl names its actors at random, and a restore in an earlier job has rewound this generator.
    random.seed()
    runner = TaskRunnerV1.__ray_actor_class__()
    Sampler.before_step, Sampler.batches = before_step, []
    try:
        # One queue serves every job, which saves starting its processes again.
        with patch.object(tq, "close"):
            runner.run(config)
    finally:
        with contextlib.suppress(AttributeError):
            ray.kill(runner.trainer.llm_server_manager.global_load_balancer)
            for pool in runner.trainer.resource_pool_manager.resource_pool_dict.values():
                for group in pool.pgs:
                    ray.util.remove_placement_group(group)
        for partition, items in tq.kv_list().items():
            if items:
                tq.kv_clear(keys=list(items), partition_id=partition)
    return Sampler.batches

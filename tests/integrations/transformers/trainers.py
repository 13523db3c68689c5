"""Small real trainers, and callbacks that record and steer them."""

from functools import partial

import datasets
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from tests.agent.training import Operator
from tests.support import wait_for
from trainer_agent.integrations.transformers import guard
from trainer_agent.rl import tiny

torch.set_num_threads(1)
datasets.disable_progress_bars()

QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "bf16": False, "gradient_checkpointing": False}
PROBLEMS = tiny.sum_problems(1)[0]


def save_model(path):
    torch.manual_seed(0)
    model, tokenizer = tiny._model(), tiny._tokenizer()
    model.config.attention_dropout = 0.05
    tokenizer.pad_token = tokenizer.eos_token
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


def lora():
    from peft import LoraConfig

    return LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def examples(count):
    texts = ([*each["prompt"], *each["answer"]] for each in PROBLEMS[:count])
    return [{"input_ids": [tiny.VOCABULARY[token] for token in text]} for text in texts]


def collate(rows, hidden):
    """Hides labels at random, as a masked-language collator does."""
    tokens = torch.tensor([list(row["input_ids"]) for row in rows])
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(tokens.shape) < hidden, -100)}


def fine_tuner(model_path, output, *, peft=False, kind=Trainer, data=None, hidden=0.1, load_options=None, **settings):
    """An epoch is 13 batches, so 7 steps, the last of them short."""
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(model_path, **load_options or {})
    if peft:
        from peft import get_peft_model

        model = get_peft_model(model, lora())
    defaults = {"max_steps": 16, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    defaults |= {"learning_rate": 1e-3, "logging_steps": 5, "save_strategy": "no"}
    args = TrainingArguments(str(output), **QUIET | defaults | settings)
    data = examples(50) if data is None else data
    collator = partial(collate, hidden=hidden)
    return recorded(kind(model, args, data_collator=collator, train_dataset=data, eval_dataset=examples(8)))


def digits(completions, **_):
    return [sum(map(int, filter(str.isdigit, text))) / 10 for text in completions]


def grpo(model_path, output, *, peft=False, kind=None, **settings):
    """An epoch is 4 rollouts."""
    import trl

    set_seed(0)
    config = trl.RLOOConfig if kind is trl.RLOOTrainer else trl.GRPOConfig
    defaults = {"max_steps": 12, "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 4}
    defaults |= {"learning_rate": 1e-3, "logging_steps": 5, "save_strategy": "no", "disable_dropout": True}
    trainer = (kind or trl.GRPOTrainer)(
        model=AutoModelForCausalLM.from_pretrained(model_path),
        processing_class=AutoTokenizer.from_pretrained(model_path),
        reward_funcs=digits,
        args=config(str(output), **QUIET | defaults | settings),
        train_dataset=datasets.Dataset.from_list(PROBLEMS[:8]),
        peft_config=lora() if peft else None,
    )
    return recorded(trainer)


class Record(TrainerCallback):
    """For each step that is run: its number, the epoch and a sum of the weights after it."""

    def __init__(self):
        self.ran = []

    def on_step_end(self, args, state, control, model, **_):
        self.ran.append((state.global_step, state.epoch, weights(model).double().sum().item()))

    @property
    def steps(self):
        return [step for step, *_ in self.ran]


def recorded(trainer):
    trainer.remove_callback(PrinterCallback)
    trainer.record = Record()
    trainer.add_callback(trainer.record)
    return trainer


def weights(model):
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters())
    return torch.cat([each.detach().flatten() for each in whole])


def history(trainer):
    """The Trainer's log, without the times."""
    timed = ("runtime", "per_second", "step_time")
    return [{key: value for key, value in row.items() if not key.endswith(timed)} for row in trainer.state.log_history]


class At(TrainerCallback):
    """Calls `action` the first time that a step ends."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step and self.action:
            action, self.action = self.action, None
            action()


class Killed(Exception):
    pass


def kill():
    raise Killed


def guarded(trainer, every=4, **options):
    return guard(trainer, "test", every=every, wait_for_verdict=True, **options)


def command(trainer, collector, step, action, *, to=None, **body):
    def issue():
        operator = Operator(collector, trainer.steadyrun.agent)
        assert operator.agent.flush(60)
        if to is not None:  # It is written in the background.
            wait_for(lambda: any(each["step"] == to for each in collector.get(operator.agent.run_id, "checkpoints")))
        target = {} if to is None else {"checkpoint_id": operator.checkpoint(to)["id"]}
        operator.at(step, action, **body, **target)

    trainer.add_callback(At(step, issue))
    return trainer


def roll_back(trainer, collector, step, to, remedies=()):
    return command(trainer, collector, step, "rollback", to=to, remedies=remedies or [])


def series(collector, trainer, name, **params):
    return collector.series(trainer.steadyrun.agent.run_id, name, **params)["values"]

"""A real Trainer, written like the Transformers examples. Its rate climbs until it diverges, unless that is lowered."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments, set_seed

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(0)
config = GPT2Config(vocab_size=32, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
rows = (torch.randint(32, (4000, 1)) + torch.randint(1, 3, (4000, 16)).cumsum(1)) % 32
optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 56 else 200)
data = [{"input_ids": row, "labels": row} for row in rows]


def collate(examples):
    with open(f"{args.output_dir}/../batches", "a") as file:
        print(trainer.state.global_step, args.data_seed, hash(tuple(examples[0]["input_ids"].tolist())), file=file)
    return {key: torch.stack([each[key] for each in examples]) for key in examples[0]}


trainer = Trainer(model, args, collate, data, optimizers=(optimizer, schedule))
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)

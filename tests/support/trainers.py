"""Short runs of transformers' and TRL's trainers, on our models and on transformers' own."""

import random
from unittest import mock

import torch
from datasets import Dataset
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from .family_rows import ROWS

# SGD follows the size of a gradient, so a loss that is scaled wrongly shows in the weights. Adam would hide it.
ARGUMENTS = {
    "max_steps": 3,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 3,
    "gradient_accumulation_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.05,
    "max_grad_norm": 0,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
}


def family_folder(tiny, row_name):
    """Return the tiny checkpoint of a row in the table of families."""
    row = ROWS[row_name]
    return tiny(row.model_type, **row.tiny)


def tokenizer_of(folder, padding_side="right"):
    return AutoTokenizer.from_pretrained(folder, pad_token="<|turn|>", padding_side=padding_side)


def token_rows(count=12):
    """Return rows of unequal lengths, whose first tokens are a prompt with no labels."""
    rng = random.Random(0)
    rows = [[rng.randrange(256) for _ in range(rng.randint(6, 20))] for _ in range(count)]
    return Dataset.from_list([{"input_ids": row, "labels": [-100] * 3 + row[3:]} for row in rows])


def text_rows(*columns, count=12):
    """Return rows with random text of unequal lengths in each column."""
    rng = random.Random(0)
    rows = [{name: "".join(rng.choices("abcdefgh", k=rng.randint(3, 12))) for name in columns} for _ in range(count)]
    return Dataset.from_list(rows)


def make_trainer(kind, model, folder, out, *, trainer_options=None, padding_side="right", **arguments):
    """Return the trainer of a `kind`, "trainer", "sft" or "dpo", with the tokenizer in `folder`."""
    tokenizer = tokenizer_of(folder, padding_side)
    options = {"processing_class": tokenizer}
    if kind == "trainer":
        trainer_class, config_class, data = Trainer, TrainingArguments, token_rows()
        options["data_collator"] = DataCollatorForSeq2Seq(tokenizer)
    elif kind == "sft":
        trainer_class, config_class, data = SFTTrainer, SFTConfig, text_rows("prompt", "completion")
    else:
        trainer_class, config_class, data = DPOTrainer, DPOConfig, text_rows("prompt", "chosen", "rejected")
    options |= {"train_dataset": data, "eval_dataset": data.select(range(5))} | (trainer_options or {})
    with mock.patch.dict("os.environ", CI="1"):  # or TRL would report the run to the hub
        return trainer_class(model=model, args=config_class(str(out), **ARGUMENTS | arguments), **options)


def logged(trainer, name="loss"):
    """Return a metric's value at each step that logged it."""
    return torch.tensor([entry[name] for entry in trainer.state.log_history if name in entry])

"""`twinpass train`, whose flags are the fields of `twinpass.train.Settings`."""

from typing import Annotated

from typer import Option

from .options import Backend, Device, Overrides, Tokenizer, read_overrides

_MODEL_HELP = (
    "A folder, a hub id or a .pth file to fine-tune. To pretrain, a config file or one of small-qwen3, small-moe, "
    "small-mhc and small-rwkv-x."
)


def train(
    model: Annotated[str, Option(help=_MODEL_HELP)],
    data: Annotated[str, Option(help="A .txt, .jsonl or .parquet file, or a hub id, with text or messages.")],
    out: Annotated[str, Option(help="The folder for checkpoints, curves and the result.")],
    steps: Annotated[int | None, Option(help="Optimiser steps. Give this or --epochs.")] = None,
    epochs: Annotated[float | None, Option(help="Passes over the data. Give this or --steps.")] = None,
    chat_template: Annotated[str | None, Option(help="A .jinja file, or a model to take the template from.")] = None,
    revision: Annotated[str | None, Option(help="The branch, tag or commit of a model on the hub.")] = None,
    keep_checkpoints: Annotated[int, Option(help="How many of the newest checkpoints to keep.")] = 2,
    keep_best: Annotated[bool, Option("--keep-best", help="Also keep the one with the lowest held-out loss.")] = False,
    batch_size: Annotated[int, Option(help="Rows in a step, over all micro-batches and ranks.")] = 8,
    seq_len: Annotated[int | None, Option(help="Tokens in a row. Default: 512.")] = None,
    accumulate: Annotated[int, Option(help="Micro-batches in a step, on each rank. More save memory.")] = 1,
    lr: Annotated[float | None, Option(help="Default: 1e-3 to pretrain, 2e-5 to fine-tune, 2e-4 for LoRA.")] = None,
    warmup: Annotated[int | None, Option(help="Warm-up steps. Default: a twentieth of all.")] = None,
    decay_to: Annotated[float, Option(help="The share of lr at which the cosine ends.")] = 0.1,
    weight_decay: Annotated[float | None, Option(help="Default: 0.1, and 0 for LoRA.")] = None,
    clip: Annotated[float, Option(help="The largest gradient norm. 0 is off.")] = 1.0,
    lora_rank: Annotated[int, Option(help="Train a new adapter of this rank in place of the weights.")] = 0,
    lora_alpha: Annotated[float | None, Option(help="Default: twice the rank.")] = None,
    lora_targets: Annotated[list[str] | None, Option("--lora-target", help="Such as q_proj. May be repeated.")] = None,
    lora_dropout: Annotated[float, Option(help="Dropout on the adapter's inputs.")] = 0.0,
    adapter: Annotated[str | None, Option(help="Train this saved adapter further.")] = None,
    checkpoint_activations: Annotated[
        bool, Option("--checkpoint-activations", help="Compute each layer twice, to save memory.")
    ] = False,
    held_out: Annotated[float, Option(help="The share of records that is kept for evaluation.")] = 0.02,
    eval_every: Annotated[int, Option(help="Steps between evaluations.")] = 100,
    save_every: Annotated[int, Option(help="Steps between checkpoints.")] = 500,
    subset: Annotated[str | None, Option(help="The subset of a dataset on the hub.")] = None,
    split: Annotated[str, Option(help="The split of a dataset on the hub.")] = "train",
    tokenizer: Tokenizer = None,
    overrides: Overrides = None,
    dtype: Annotated[str, Option(help="bfloat16 or float32. Auto is the first on a GPU.")] = "auto",
    device: Device = "auto",
    backend: Backend = "auto",
    seed: Annotated[int, Option(help="Seeds new weights, the order of the data and dropout.")] = 0,
    resume: Annotated[bool, Option("--resume", help="Continue from the last checkpoint, if there is one.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in the folder.")] = False,
    quiet: Annotated[bool, Option("--quiet", help="Show no progress.")] = False,
) -> None:
    """Pretrain or fine-tune a model, or train a LoRA adapter. Runs under torchrun too."""
    arguments = dict(locals())  # this must stay the first statement, so that it holds the parameters alone
    arguments["config_overrides"] = read_overrides(arguments.pop("overrides"))

    from ..train import train as run_training

    run_training(**arguments)

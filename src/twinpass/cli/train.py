"""`twinpass train`, whose flags are the fields of `twinpass.train.Settings`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from .options import (
    Backend,
    Columns,
    Delimiter,
    Device,
    Overrides,
    Quantization,
    Tokenizer,
    read_columns,
    read_delimiter,
    read_overrides,
)
from .train_config import apply_config_file, settle_flags_and_file

_MODEL_HELP = (
    "A folder, a hub id or a .pth file to fine-tune. To pretrain, a config file or one of small-qwen3, small-moe, "
    "small-mhc and small-rwkv-x."
)
_DATA_HELP = "A file (JSON, JSON Lines, CSV, TSV, Parquet, Arrow, text), folder, pattern or hub id. May be repeated."
_CONFIG_HELP = "A YAML file with any of these options, as in 'lr: 2e-4'. Flags override it."


def train(
    context: Context,
    model: Annotated[str, Option(help=_MODEL_HELP)],
    data: Annotated[list[str], Option(help=_DATA_HELP)],
    out: Annotated[str | None, Option(help="The folder for checkpoints, curves and the result.")] = None,
    steps: Annotated[int | None, Option(help="Optimiser steps. Give this or --epochs.")] = None,
    epochs: Annotated[float | None, Option(help="Passes over the data. Give this or --steps.")] = None,
    config: Annotated[Path | None, Option(help=_CONFIG_HELP, is_eager=True, callback=apply_config_file)] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be learnt from the data, and stop.")] = False,
    column: Columns = None,
    delimiter: Delimiter = None,
    eval_data: Annotated[list[str] | None, Option(help="Evaluate on this, and hold nothing out. As --data.")] = None,
    eval_split: Annotated[str | None, Option(help="Evaluate on this split of --eval-data, or else of --data.")] = None,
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
    lora_expert_rank: Annotated[int | None, Option(help="The rank on routed experts. Default: --lora-rank.")] = None,
    lora_alpha: Annotated[float | None, Option(help="Default: twice the rank.")] = None,
    lora_targets: Annotated[list[str] | None, Option("--lora-target", help="Such as q_proj. May be repeated.")] = None,
    lora_dropout: Annotated[float, Option(help="Dropout on the adapter's inputs.")] = 0.0,
    adapter: Annotated[str | None, Option(help="Train this saved adapter further.")] = None,
    quantization: Quantization = None,
    checkpoint_activations: Annotated[
        bool, Option("--checkpoint-activations", help="Compute each layer twice, to save memory.")
    ] = False,
    recompute_attention: Annotated[
        bool, Option("--recompute-attention", help="With --checkpoint-activations, save the memory of attention too.")
    ] = False,
    held_out: Annotated[float, Option(help="The share of records that is kept for evaluation.")] = 0.02,
    eval_every: Annotated[int, Option(help="Steps between evaluations.")] = 100,
    save_every: Annotated[int, Option(help="Steps between checkpoints.")] = 500,
    subset: Annotated[str | None, Option(help="The subset of a dataset on the hub or in a folder.")] = None,
    split: Annotated[str, Option(help="The split of a dataset on the hub or in a folder.")] = "train",
    tokenizer: Tokenizer = None,
    overrides: Overrides = None,
    dtype: Annotated[str, Option(help="bfloat16 or float32. Auto is the first on a GPU.")] = "auto",
    device: Device = "auto",
    backend: Backend = "auto",
    exact: Annotated[bool, Option("--exact", help="Compute the bits that `serve --exact` does. Needs a GPU.")] = False,
    enforce_eager: Annotated[bool, Option("--enforce-eager", help="No CUDA graphs.")] = False,
    seed: Annotated[int, Option(help="Seeds new weights, the order of the data and dropout.")] = 0,
    resume: Annotated[bool, Option("--resume", help="Continue from the last checkpoint, if there is one.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in the folder.")] = False,
    quiet: Annotated[bool, Option("--quiet", help="Show no progress.")] = False,
) -> None:
    """Pretrain or fine-tune a model, or train a LoRA or QLoRA adapter. Runs under torchrun too."""
    arguments = dict(locals())  # this must stay the first statement, so that it holds the parameters alone
    for name in ("context", "config", "dry_run"):
        del arguments[name]
    settle_flags_and_file(context, arguments)
    arguments["config_overrides"] = read_overrides(arguments.pop("overrides"))
    arguments["column"] = read_columns(arguments["column"])
    arguments["eval_data"] = eval_data or None
    arguments["delimiter"] = read_delimiter(arguments["delimiter"])

    if dry_run:
        from ..train.preview import describe_data

        encoding = sys.stdout.encoding or "utf-8"  # which may lack some of the data's characters
        print(describe_data(**arguments).encode(encoding, "backslashreplace").decode(encoding))
        return
    if out is None:
        raise ValueError("give --out, the folder for the result, or --dry-run")
    if steps is None and epochs is None:
        raise ValueError("give --steps or --epochs")

    from ..train import train as run_training

    run_training(**arguments)

"""`twinpass train`, whose flags are the fields of `twinpass.train.Settings`."""

from typing import Annotated

from typer import Context, Option

from . import run_options as run
from .options import Backend, Columns, Delimiter, Device, Overrides, Quantization, Tokenizer
from .run_options import print_preview, read_run_arguments

_MODEL_HELP = (
    "A folder, a hub id or a .pth file to fine-tune. To pretrain, a config file or one of small-qwen3, small-moe, "
    "small-mhc and small-rwkv-x."
)
_LR_HELP = "Default: 1e-3 to pretrain, 2e-5 to fine-tune, 2e-4 for LoRA. For DPO 1e-6, and 1e-5 with LoRA."


def train(
    context: Context,
    model: Annotated[str, Option(help=_MODEL_HELP)],
    data: run.Data,
    out: run.Out = None,
    steps: run.Steps = None,
    epochs: run.Epochs = None,
    config: run.ConfigFile = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be learnt from the data, and stop.")] = False,
    objective: Annotated[str, Option(help="sft, or dpo to learn from 'prompt', 'chosen' and 'rejected'.")] = "sft",
    beta: Annotated[float | None, Option(help="For DPO: higher stays closer to the start. Default: 0.1.")] = None,
    column: Columns = None,
    delimiter: Delimiter = None,
    eval_data: run.EvalData = None,
    eval_split: run.EvalSplit = None,
    system: run.System = None,
    chat_template: run.ChatTemplate = None,
    revision: Annotated[str | None, Option(help="The branch, tag or commit of a model on the hub.")] = None,
    keep_checkpoints: run.KeepCheckpoints = 2,
    keep_best: Annotated[bool, Option("--keep-best", help="Also keep the one with the lowest held-out loss.")] = False,
    batch_size: Annotated[int, Option(help="Rows, or DPO's pairs, in a step, over all micro-batches and ranks.")] = 8,
    seq_len: Annotated[int | None, Option(help="Tokens in a row. Default: 512, and 1024 for DPO.")] = None,
    accumulate: Annotated[int, Option(help="Micro-batches in a step, on each rank. More save memory.")] = 1,
    lr: Annotated[float | None, Option(help=_LR_HELP)] = None,
    warmup: run.Warmup = None,
    decay_to: run.DecayTo = 0.1,
    weight_decay: Annotated[float | None, Option(help="Default: 0.1, and 0 for LoRA or DPO.")] = None,
    clip: run.Clip = 1.0,
    lora_rank: run.LoraRank = 0,
    lora_expert_rank: run.LoraExpertRank = None,
    lora_alpha: run.LoraAlpha = None,
    lora_targets: run.LoraTargets = None,
    lora_dropout: Annotated[float, Option(help="Dropout on the adapter's inputs.")] = 0.0,
    adapter: run.Adapter = None,
    quantization: Quantization = None,
    checkpoint_activations: run.CheckpointActivations = False,
    recompute_attention: run.RecomputeAttention = False,
    held_out: run.HeldOut = 0.02,
    eval_every: run.EvalEvery = 100,
    save_every: run.SaveEvery = 500,
    subset: run.Subset = None,
    split: run.Split = "train",
    tokenizer: Tokenizer = None,
    overrides: Overrides = None,
    dtype: run.TrainingDtype = "auto",
    device: Device = "auto",
    backend: Backend = "auto",
    exact: Annotated[bool, Option("--exact", help="Compute the bits that `serve --exact` does. Needs a GPU.")] = False,
    enforce_eager: run.EnforceEager = False,
    seed: Annotated[int, Option(help="Seeds new weights, the order of the data and dropout.")] = 0,
    resume: run.Resume = False,
    overwrite: run.Overwrite = False,
    quiet: run.Quiet = False,
) -> None:
    """Train a model or a LoRA or QLoRA adapter on text, chats or preference pairs. Runs under torchrun too."""
    arguments = read_run_arguments(context, locals())  # as the first statement, this gets the parameters alone
    if dry_run:
        from ..train.preview import describe_data

        print_preview(describe_data(**arguments))
        return

    from ..train import train as run_training

    run_training(**arguments)

"""The options that `twinpass train` and `twinpass rl` share, and how both commands read them."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from .options import read_columns, read_delimiter, read_overrides
from .train_config import apply_config_file, settle_flags_and_file

_DATA_HELP = "A file (JSON, JSON Lines, CSV, TSV, Parquet, Arrow, text), folder, pattern or hub id. May be repeated."
_CONFIG_HELP = "A YAML file with any of these options, as in 'lr: 2e-4'. Flags override it."

Data = Annotated[list[str], Option(help=_DATA_HELP)]
Out = Annotated[str | None, Option(help="The folder for checkpoints, curves and the result.")]
Steps = Annotated[int | None, Option(help="Training steps. Give this or --epochs.")]
Epochs = Annotated[float | None, Option(help="Passes over the data. Give this or --steps.")]
ConfigFile = Annotated[Path | None, Option(help=_CONFIG_HELP, is_eager=True, callback=apply_config_file)]
EvalData = Annotated[list[str] | None, Option(help="Evaluate on this, and hold nothing out. As --data.")]
EvalSplit = Annotated[str | None, Option(help="Evaluate on this split of --eval-data, or else of --data.")]
ChatTemplate = Annotated[str | None, Option(help="A .jinja file, or a model to take the template from.")]
System = Annotated[str | None, Option(metavar="TEXT", help="The system prompt of each conversation that has none.")]
KeepCheckpoints = Annotated[int, Option(help="How many of the newest checkpoints to keep.")]
Warmup = Annotated[int | None, Option(help="Warm-up steps. Default: a twentieth of all.")]
DecayTo = Annotated[float, Option(help="The share of lr at which the cosine ends.")]
Clip = Annotated[float, Option(help="The largest gradient norm. 0 is off.")]
LoraRank = Annotated[int, Option(help="Train a new adapter of this rank in place of the weights.")]
LoraExpertRank = Annotated[int | None, Option(help="The rank on routed experts. Default: --lora-rank.")]
LoraAlpha = Annotated[float | None, Option(help="Default: twice the rank.")]
LoraTargets = Annotated[list[str] | None, Option("--lora-target", help="Such as q_proj. May be repeated.")]
Adapter = Annotated[str | None, Option(help="Train this saved adapter further.")]
CheckpointActivations = Annotated[
    bool, Option("--checkpoint-activations", help="Compute each layer twice, to save memory.")
]
RecomputeAttention = Annotated[
    bool, Option("--recompute-attention", help="With --checkpoint-activations, save the memory of attention too.")
]
HeldOut = Annotated[float, Option(help="The share of records that is kept for evaluation.")]
EvalEvery = Annotated[int, Option(help="Steps between evaluations.")]
SaveEvery = Annotated[int, Option(help="Steps between checkpoints.")]
Subset = Annotated[str | None, Option(help="The subset of a dataset on the hub or in a folder.")]
Split = Annotated[str, Option(help="The split of a dataset on the hub or in a folder.")]
TrainingDtype = Annotated[str, Option(help="bfloat16 or float32. Auto is the first on a GPU.")]
EnforceEager = Annotated[bool, Option("--enforce-eager", help="No CUDA graphs.")]
Resume = Annotated[bool, Option("--resume", help="Continue from the last checkpoint, if there is one.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run in the folder.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress.")]


def read_run_arguments(context: Context, parameters: dict[str, Any]) -> dict[str, Any]:
    """Return a command's parameters as the keywords of the run. Only a dry run may lack a folder and a length."""
    arguments = {name: value for name, value in parameters.items() if name not in ("context", "config", "dry_run")}
    settle_flags_and_file(context, arguments)
    arguments["config_overrides"] = read_overrides(arguments.pop("overrides"))
    arguments["column"] = read_columns(arguments["column"])
    arguments["eval_data"] = arguments["eval_data"] or None
    arguments["delimiter"] = read_delimiter(arguments["delimiter"])
    if not parameters["dry_run"]:
        if arguments["out"] is None:
            raise ValueError("give --out, the folder for the result, or --dry-run")
        if arguments["steps"] is None and arguments["epochs"] is None:
            raise ValueError("give --steps or --epochs")
    return arguments


def print_preview(text: str) -> None:
    """Print a dry run's text, with escapes for those of the data's characters that the output's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))

"""`twinpass rl`, whose flags are the fields of `twinpass.rl.GRPOSettings`."""

import traceback
from typing import Annotated

from typer import Context, Option

from . import run_options as run
from .options import Backend, Delimiter, Device, Overrides, Quantization, Revision, Tokenizer, read_json_entries
from .run_options import print_preview, read_run_arguments

_REWARD_HELP = "module:function, file.py:function, exact_match, number_match or regex_match=PATTERN. May be repeated."
_COLUMN_HELP = (
    "The data's name for a field: prompt=NAME for plain text, user=NAME for a chat, or a name for the rewards, as in "
    "answer=solution. May be repeated."
)
_CORRECTION_HELP = (
    "How the loss makes up for a gap outside exact mode: sequence_mask, sequence_truncate, token_mask, token_truncate "
    "or none."
)


def rl(
    context: Context,
    model: Annotated[str, Option(help="A folder, a hub id or a .pth file.")],
    data: run.Data,
    reward: Annotated[list[str], Option(help=_REWARD_HELP)],
    out: run.Out = None,
    steps: run.Steps = None,
    epochs: run.Epochs = None,
    config: run.ConfigFile = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the prompts, import the rewards, and stop.")] = False,
    reward_weights: Annotated[
        list[float] | None, Option("--reward-weight", "--reward-weights", help="One for each --reward.")
    ] = None,
    tools: Annotated[
        list[str] | None, Option("--tool", "--tools", help="module:function, for the model to call. May be repeated.")
    ] = None,
    max_tool_calling_iterations: Annotated[int | None, Option(help="The most turns whose calls are answered.")] = None,
    column: Annotated[list[str] | None, Option(metavar="FIELD=NAME", help=_COLUMN_HELP)] = None,
    delimiter: Delimiter = None,
    system: run.System = None,
    chat_template: run.ChatTemplate = None,
    chat_template_kwargs: Annotated[
        list[str] | None, Option(metavar="KEY=JSON", help="As in enable_thinking=false. May be repeated.")
    ] = None,
    batch_size: Annotated[int, Option(help="Prompts in a step, over all ranks.")] = 32,
    num_generations: Annotated[int, Option(help="Completions of each prompt.")] = 8,
    max_tokens: Annotated[int, Option(help="The most tokens of a completion, with its tools' results.")] = 256,
    seq_len: Annotated[int | None, Option(help="The most tokens with the prompt. Default: the context.")] = None,
    temperature: Annotated[float, Option(help="Of sampling, and of the logprobs in the loss.")] = 1.0,
    top_p: Annotated[float, Option(help="Sample from the likeliest tokens with this much probability.")] = 1.0,
    top_k: Annotated[int, Option(help="Sample from this many of the likeliest tokens. 0 is off.")] = 0,
    min_p: Annotated[float, Option(help="Leave out tokens below this share of the likeliest's probability.")] = 0.0,
    loss_type: Annotated[str, Option(help="dapo, grpo, dr_grpo or cispo.")] = "dapo",
    importance_sampling_level: Annotated[str, Option(help="Ratios by token, or by sequence as in GSPO.")] = "token",
    epsilon: Annotated[float, Option(help="How far from 1 a ratio is clipped.")] = 0.2,
    epsilon_high: Annotated[float | None, Option(help="The same, above 1. Default: --epsilon.")] = None,
    delta: Annotated[float | None, Option(help="A cap on the ratio where the advantage is negative.")] = None,
    beta: Annotated[float, Option(help="The weight of the KL term. 0 needs no reference.")] = 0.0,
    use_bias_correction_kl: Annotated[bool, Option(help="Weigh the KL term by the ratio.")] = True,
    num_iterations: Annotated[int, Option(help="Updates on each batch.")] = 1,
    mask_truncated_completions: Annotated[
        bool, Option("--mask-truncated-completions", help="Give no loss to a completion that a limit ended.")
    ] = False,
    scale_rewards: Annotated[
        str, Option(help="Divide advantages by the spread of the group, batch or none.")
    ] = "group",
    multi_objective_aggregation: Annotated[
        str, Option(help="For several rewards: sum_then_normalize or normalize_then_sum.")
    ] = "sum_then_normalize",
    sampler_correction: Annotated[str, Option(help=_CORRECTION_HELP)] = "token_truncate",
    sampler_correction_max: Annotated[float, Option(help="The factor above which that masks or truncates.")] = 3.0,
    lr: Annotated[float | None, Option(help="Default: 1e-6, and 1e-5 for LoRA.")] = None,
    warmup: run.Warmup = None,
    decay_to: run.DecayTo = 0.1,
    weight_decay: Annotated[float | None, Option(help="Default: 0.")] = None,
    clip: run.Clip = 1.0,
    lora_rank: run.LoraRank = 0,
    lora_expert_rank: run.LoraExpertRank = None,
    lora_alpha: run.LoraAlpha = None,
    lora_targets: run.LoraTargets = None,
    adapter: run.Adapter = None,
    quantization: Quantization = None,
    micro_batch_tokens: Annotated[int | None, Option(help="Tokens in a pass of the update. Fewer save memory.")] = None,
    checkpoint_activations: run.CheckpointActivations = False,
    recompute_attention: run.RecomputeAttention = False,
    gpu_memory_utilization: Annotated[float, Option(help="The share of the GPU to fill while sampling.")] = 0.9,
    held_out: run.HeldOut = 0.02,
    eval_data: run.EvalData = None,
    eval_split: run.EvalSplit = None,
    eval_every: run.EvalEvery = 50,
    num_generations_eval: Annotated[int | None, Option(help="For held-out prompts. Default: as in training.")] = None,
    save_every: run.SaveEvery = 50,
    keep_checkpoints: run.KeepCheckpoints = 2,
    keep_best: Annotated[bool, Option("--keep-best", help="Also keep the one with the best held-out reward.")] = False,
    num_completions_to_log: Annotated[int, Option(help="Completions of each step in TensorBoard.")] = 4,
    subset: run.Subset = None,
    split: run.Split = "train",
    revision: Revision = None,
    tokenizer: Tokenizer = None,
    overrides: Overrides = None,
    dtype: run.TrainingDtype = "auto",
    device: Device = "auto",
    backend: Backend = "auto",
    exact: Annotated[bool | None, Option(help="Sample and train on the same bits. Default: with Triton.")] = None,
    enforce_eager: run.EnforceEager = False,
    seed: Annotated[int, Option(help="Seeds a new adapter, the order of the prompts and sampling.")] = 0,
    resume: run.Resume = False,
    overwrite: run.Overwrite = False,
    quiet: run.Quiet = False,
) -> None:
    """Train a model or an adapter to raise a reward, with GRPO or a relative. Runs under torchrun too."""
    arguments = read_run_arguments(context, locals())  # as the first statement, this gets the parameters alone
    arguments["chat_template_kwargs"] = read_json_entries(
        arguments["chat_template_kwargs"], flag="--chat-template-kwargs", example="enable_thinking=false"
    )
    arguments["reward_weights"] = reward_weights or None
    arguments["scale_rewards"] = {"true": True, "false": False}.get(scale_rewards.lower(), scale_rewards)
    arguments["tools"] = tools or None

    from ..rl import grpo
    from ..rl.preview import describe_task
    from ..rl.user_functions import UserFunctionError

    try:
        if dry_run:
            print_preview(describe_task(**arguments))
        else:
            grpo(**arguments)
    except UserFunctionError as error:
        if error.__cause__ is not None:  # the fault is in the user's code, and they need to see where
            traceback.print_exception(error.__cause__)
        raise

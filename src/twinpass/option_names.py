"""What to tell someone who gives `train` or `rl` an option that it lacks, as a keyword, a flag or a key in YAML."""

from collections.abc import Collection
from difflib import get_close_matches

# Names from TRL's configs and trainers, and from PEFT's `LoraConfig`, with the options that have their meaning.
_OUR_NAMES = {
    "dataset_config": "subset",
    "dataset_name": "data",
    "dataset_test_split": "eval_split",
    "dataset_train_split": "split",
    "chat_template_path": "chat_template",
    "eval_dataset": "eval_data",
    "eval_steps": "eval_every",
    "gradient_checkpointing": "checkpoint_activations",
    "activation_checkpointing": "checkpoint_activations",
    "learning_rate": "lr",
    "load_best_model_at_end": "keep_best",
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_targets",
    "max_completion_length": "max_tokens",
    "max_grad_norm": "clip",
    "max_length": "seq_len",
    "max_steps": "steps",
    "model_name_or_path": "model",
    "model_revision": "revision",
    "num_completions_to_print": "num_completions_to_log",
    "num_train_epochs": "epochs",
    "output_dir": "out",
    "processing_class": "tokenizer",
    "resume_from_checkpoint": "resume",
    "reward_funcs": "reward",
    "save_steps": "save_every",
    "save_total_limit": "keep_checkpoints",
    "target_modules": "lora_targets",
    "train_dataset": "data",
    "vllm_gpu_memory_utilization": "gpu_memory_utilization",
    "vllm_importance_sampling_clip_max": "sampler_correction_max",
    "vllm_importance_sampling_mode": "sampler_correction",
    "warmup_steps": "warmup",
}
_BATCH_ADVICE = "batch_size counts a whole step over all processes, in rows, pairs or prompts"
# Those that no option can simply replace.
_ADVICE = {
    "callbacks": "there are no callbacks, and the call returns a record of each step",
    "generation_batch_size": _BATCH_ADVICE,
    "gradient_accumulation_steps": _BATCH_ADVICE,
    "per_device_train_batch_size": _BATCH_ADVICE,
    "report_to": "every run writes log.jsonl and TensorBoard's curves into its folder",
    "steps_per_generation": _BATCH_ADVICE,
    "local_rank": "torchrun sets that in the environment",
    "max_prompt_length": "seq_len bounds a prompt and its completion together",
    "peft_config": "give lora_rank, and lora_alpha and lora_targets if you need them",
    "use_vllm": "the sampler is always twinpass's engine",
    "warmup_ratio": "give warmup, which counts steps",
}
_MIN_LIKENESS = 0.8  # of a misspelling. Below this, the nearest name is often an option with another meaning.


def advise_on_unknown(name: str, known_names: Collection[str]) -> str | None:
    """Return a clause on what to give in place of an unknown option, or None if nothing is likely to be meant."""
    name = name.lstrip("-").replace("-", "_")
    if name in _ADVICE:
        return _ADVICE[name]
    if name in _OUR_NAMES:
        return f"here it is called {_OUR_NAMES[name]}" if _OUR_NAMES[name] in known_names else None
    matches = get_close_matches(name, known_names, n=1, cutoff=_MIN_LIKENESS)
    return f"did you mean {matches[0]}?" if matches else None

"""A task that a tiny random model can learn, and what the tests of `grpo` compare of two runs."""

import json

PROMPTS = [{"prompt": f"Prompt {number}" + "." * number, "number": number} for number in range(7)]
SMALL = {"batch_size": 3, "num_generations": 4, "max_tokens": 4, "lr": 3e-3, "held_out": 0, "device": "cpu"}
_MEASURED = ("sampling_seconds", "reward_seconds", "update_seconds", "tokens_per_second", "peak_memory_gib")


def even_share(completion_ids, **_):
    """Reward the share of a completion's tokens whose ids are even."""
    return [sum(token_id % 2 == 0 for token_id in token_ids) / len(token_ids) for token_ids in completion_ids]


def first_token(completion_ids, **_):
    """Reward a high first token, which differs between almost any two samples."""
    return [token_ids[0] / 256 for token_ids in completion_ids]


def repeatable_log(out):
    """Return the lines of a run's log without its times and memory."""
    lines = map(json.loads, (out / "log.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name not in _MEASURED} for line in lines]


def write_prompts(file, prompts=PROMPTS):
    """Write the prompts as JSON Lines, and return the file."""
    file.write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))
    return file


def flags(**options):
    """Return keywords of `grpo` as flags of the command."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]

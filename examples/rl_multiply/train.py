"""Teaches SmolLM2 to multiply with a tool, in a few minutes on a CPU. The run is written to ./multiply-run.

SmolLM2's own chat template has no tools, so template.jinja adds them. The model does not know how calls are written, so
each prompt begins with one worked example. The reward is for the right product alone, and not for calling the tool.
"""

import random
from pathlib import Path

from twinpass.rl import grpo, number_match


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return int(a) * int(b)  # the model may write any type, and a string times a number could fill the memory


CALL = {"type": "function", "function": {"name": "multiply", "arguments": {"a": 12, "b": 34}}}
WORKED_EXAMPLE = [
    {"role": "user", "content": "What is 12 times 34?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "multiply", "content": "408"},
    {"role": "assistant", "content": "408"},
]
QUESTIONS = ["What is {} times {}?", "Find the product of {} and {}.", "How much is {} x {}?"]

rng = random.Random(0)
pairs = rng.sample([(a, b) for a in range(13, 100) for b in range(a, 100)], 80)
prompts = [
    {"prompt": [*WORKED_EXAMPLE, {"role": "user", "content": rng.choice(QUESTIONS).format(a, b)}], "answer": a * b}
    for a, b in pairs
]

records = grpo(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompts[:64],
    "multiply-run",
    steps=12,
    reward=number_match,
    tools=[multiply],
    chat_template=Path(__file__).with_name("template.jinja"),
    max_tool_calling_iterations=1,
    max_tokens=48,
    batch_size=2,
    num_generations=8,
    lora_rank=8,
    lr=5e-4,
    warmup=0,
    decay_to=1.0,
    eval_data=prompts[64:],
    num_generations_eval=2,
)
for record in records:
    print(f"step {record.step}: reward {record.reward:.2f}, calls in an episode {record.tool_calls:.2f}")
print(f"held-out reward {records[-1].held_out_reward:.2f}")

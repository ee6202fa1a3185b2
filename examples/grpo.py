"""GRPO teaches a new model to count on from a digit. On a GPU the sampler's logprobs are the trainer's, bit for bit."""

import torch

from twinpass import LLM, SamplingParams, load_model
from twinpass.train import CONFIGS, Optimiser

STEPS = 30
DIGITS = 10  # the vocabulary; each digit is also a prompt
GROUP_SIZE = 16  # samples of each prompt
MAX_TOKENS = 4
TEMPERATURE = 0.9

config = CONFIGS["small-qwen3"]
overrides = {"vocab_size": DIGITS, "num_hidden_layers": 1, "tie_word_embeddings": False}
exact = torch.cuda.is_available()  # exact mode needs the Triton kernels
model = load_model(config, load_format="dummy", exact=exact, **overrides)
optimiser = Optimiser(model)
llm = LLM(model, logprobs_mode="tempered", max_model_len=64, seed=0)  # It samples from the model's own weights.
prompts = [[digit] for digit in range(DIGITS)]
params = SamplingParams(temperature=TEMPERATURE, n=GROUP_SIZE, max_tokens=MAX_TOKENS, logprobs=0)

for step in range(STEPS):
    llm.wake_up()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    llm.sleep()  # The memory of the KV cache is now free for the update.
    rollouts = [(output.prompt_token_ids, sample) for output in outputs for sample in output.outputs]
    tokens = torch.tensor([prompt + sample.token_ids for prompt, sample in rollouts])  # [rollouts, 1 + MAX_TOKENS]
    sampler_logprobs = torch.tensor([sample.token_logprobs for _, sample in rollouts], device=model.device)

    # The reward is the share of tokens that are one more than the token before. A sample competes with its group.
    counts_on = tokens.diff() % DIGITS == 1
    rewards = counts_on.float().mean(1).view(DIGITS, GROUP_SIZE)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)

    trainer_logprobs = torch.stack(model.token_logprobs(tokens, TEMPERATURE))  # [rollouts, MAX_TOKENS]
    # With one update for each batch the ratio is 1, so GRPO's clipping never acts.
    ratios = (trainer_logprobs - sampler_logprobs).exp()
    loss = -(ratios * advantages.view(-1, 1).to(model.device)).mean()
    loss.backward()
    optimiser.step(lr=3e-4)
    optimiser.zero_grad()

    gap = (trainer_logprobs.detach() - sampler_logprobs).abs().max()
    print(f"step {step + 1}: reward {rewards.mean():.3f}, gap {gap:g}")

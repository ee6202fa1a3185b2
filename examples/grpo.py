"""GRPO teaches a new model to count on from a digit. On a GPU the sampler's logprobs are the trainer's, bit for bit."""

import torch

from twinpass import LLM, SamplingParams, load_model
from twinpass.train import CONFIGS, Optimiser

STEPS, GROUP, LENGTH, TEMPERATURE = 30, 16, 4, 0.9
config = {"vocab_size": 10, "num_hidden_layers": 1, "tie_word_embeddings": False}
shared = {"load_format": "dummy", "exact": torch.cuda.is_available()}
model = load_model(CONFIGS["small-qwen3"], **shared, **config)
llm = LLM(CONFIGS["small-qwen3"], **shared, config_overrides=config, logprobs_mode="tempered", max_model_len=64, seed=0)
optimiser = Optimiser(model)
params = SamplingParams(temperature=TEMPERATURE, n=GROUP, max_tokens=LENGTH, logprobs=0)

for step in range(STEPS):
    llm.update_weights(model.named_parameters())
    outputs = llm.generate([[digit] for digit in range(10)], params, use_tqdm=False)
    tokens = torch.tensor([output.prompt_token_ids + own.token_ids for output in outputs for own in output.outputs])
    sampled = torch.tensor([own.token_logprobs for output in outputs for own in output.outputs], device=model.device)

    rewards = (tokens.diff() % 10 == 1).float().mean(1).view(10, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    logprobs = torch.stack(model.token_logprobs(tokens, TEMPERATURE))
    # With one update for each batch the ratio is 1, so GRPO's clipping never acts.
    loss = -((logprobs - sampled).exp() * advantages.view(-1, 1).to(model.device)).mean()
    loss.backward()
    optimiser.step(lr=3e-4)
    optimiser.zero_grad()
    print(f"step {step + 1}: reward {rewards.mean():.3f}, gap {(logprobs.detach() - sampled).abs().max():g}")

"""Comparing an exact engine with itself and with the model that trains."""

import random

import torch


def results(outputs):
    return [
        (
            output.prompt_token_logprobs,
            answer.token_ids,
            answer.token_logprobs,
            [list(top.items()) for top in answer.top_logprobs],
        )
        for output in outputs
        for answer in output.outputs
    ]


def shuffled(llm, prompts, params, adapters, batch, seed):
    """Return the outputs in the prompts' order, from batches in another."""
    order = random.Random(seed).sample(range(len(prompts)), len(prompts))
    outputs = {}
    for start in range(0, len(order), batch):
        numbers = order[start : start + batch]
        batch_outputs = llm.generate(
            [prompts[number] for number in numbers],
            [params[number] for number in numbers],
            use_tqdm=False,
            lora=[adapters[number] for number in numbers],
        )
        outputs |= zip(numbers, batch_outputs, strict=True)
    return [outputs[number] for number in range(len(prompts))]


def gap(model, outputs, temperatures, batch):
    """Return the largest difference between the engine's logprobs and the model's, which carry gradients."""
    largest = 0.0
    for start in range(0, len(outputs), batch):
        batch_outputs = outputs[start : start + batch]
        sequences = [output.prompt_token_ids + output.outputs[0].token_ids for output in batch_outputs]
        batch_logprobs = model.token_logprobs(sequences, temperatures[start : start + batch])
        for output, trained in zip(batch_outputs, batch_logprobs, strict=True):
            served = torch.tensor((output.prompt_token_logprobs or [None])[1:] + output.outputs[0].token_logprobs)
            assert trained.requires_grad
            assert served.isfinite().all()
            largest = max(largest, float((trained.detach()[-len(served) :].cpu() - served).abs().max()))
    return largest

"""Comparing an exact engine with itself and with the model that trains."""

import random

import torch

from .oracle import run


def results(outputs):
    return [
        (
            output.prompt_token_logprobs,
            own.token_ids,
            own.token_logprobs,
            [list(top.items()) for top in own.top_logprobs],
        )
        for output in outputs
        for own in output.outputs
    ]


def shuffled(llm, prompts, params, adapters, batch, seed):
    """The outputs in the prompts' order, from batches in another."""
    order, found = random.Random(seed).sample(range(len(prompts)), len(prompts)), {}
    for start in range(0, len(order), batch):
        own = order[start : start + batch]
        given = [[each[i] for i in own] for each in (prompts, params, adapters)]
        found |= zip(
            own, llm.generate(*given[:2], False, given[2]) if any(adapters) else run(llm, *given[:2]), strict=True
        )
    return [found[i] for i in range(len(prompts))]


def gap(model, outputs, temperatures, batch):
    """The largest difference between the engine's logprobs and the model's, which carry gradients."""
    largest = 0.0
    for start in range(0, len(outputs), batch):
        own = outputs[start : start + batch]
        sequences = [output.prompt_token_ids + output.outputs[0].token_ids for output in own]
        for output, trained in zip(
            own, model.token_logprobs(sequences, temperatures[start : start + batch]), strict=True
        ):
            served = torch.tensor((output.prompt_token_logprobs or [None])[1:] + output.outputs[0].token_logprobs)
            assert trained.requires_grad
            assert served.isfinite().all()
            largest = max(largest, float((trained.detach()[-len(served) :].cpu() - served).abs().max()))
    return largest

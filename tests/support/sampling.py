"""transformers as the oracle of a server that samples for a trainer."""

import torch

from .oracle import reference_model
from .rule import error


@torch.no_grad()
def all_logprobs(reference, token_ids, temperature=1.0):
    """Return `[tokens - 1, vocabulary]`, in which row t has the logprobs of what follows token t."""
    return (reference(torch.tensor([token_ids[:-1]])).logits[0].double() / temperature).log_softmax(1)


def sampled_logprobs(reference, prompt, completion, temperature=1.0):
    """Return the logprob of each token of a completion."""
    rows = all_logprobs(reference, prompt + completion, temperature)[len(prompt) - 1 :]
    return rows.gather(1, torch.tensor(completion)[:, None])[:, 0]


def trained(folder, seed=0):
    """Return transformers' model of a folder with every weight moved, as by training."""
    model = reference_model(folder)
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data *= 1 + 0.2 * torch.randn(parameter.shape, generator=generator)
    return model


def assert_serves(server, reference, model=None, prompt=tuple(range(70))):
    """Assert that the server samples as the reference does, and return the version that it reports.

    The prompt fills a page, so a prefix cache that has outlived an update would show.
    """
    prompt = list(prompt)
    (choice,) = server.generate(prompt, model, max_tokens=4, temperature=0.7, logprobs=0, ignore_eos=True)["choices"]
    served = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert error(served, sampled_logprobs(reference, prompt, choice["token_ids"], 0.7)) < 1e-4
    (span,) = choice["weight_versions"]
    return span["version"]

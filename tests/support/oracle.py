"""transformers as the oracle of the engine."""

import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from twinpass import SamplingParams

from .rule import error


def reference_model(folder, dtype=torch.float32, **options):
    options.setdefault("experts_implementation", "eager")  # the one that takes any size and dtype
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options).eval()


def reference_skeleton(folder):
    """Build the text model of a folder's config on the meta device."""
    config = AutoConfig.from_pretrained(folder).get_text_config()
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def weight_shapes(model):
    return {name: weight.shape for name, weight in model.state_dict().items()}


def random_prompts(*lengths, vocab=256, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(vocab) for _ in range(length)] for length in lengths]


def greedy(max_tokens=8, **more):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True, **more}, max_tokens=max_tokens)


def everything(max_tokens=8, layers=(0, 1, -1), **more):
    return greedy(max_tokens, logprobs=3, prompt_logprobs=2, hidden_states=layers, **more)


def run(llm, prompts, params):
    return llm.generate(prompts, params, use_tqdm=False)


def ids(outputs):
    return [sample.token_ids for output in outputs for sample in output.outputs]


def assert_matches(outputs, reference, tolerance=1e-4, argmax=True):
    """Every token, logprob and hidden row that was asked for, against one full forward of transformers."""
    assert outputs
    for output in outputs:
        length = len(output.prompt_token_ids)
        for sample in output.outputs:
            tokens = torch.tensor(output.prompt_token_ids + sample.token_ids, device=reference.device)
            with torch.no_grad():
                full = reference(tokens[None, :-1], output_hidden_states=True)
            logprobs = full.logits[0].double().log_softmax(1)
            of_tokens = logprobs.gather(1, tokens[1:, None])[:, 0]
            if argmax:
                assert sample.token_ids == logprobs[length - 1 :].argmax(1).tolist()
            if sample.token_logprobs is not None:
                assert error(sample.token_logprobs, of_tokens[length - 1 :]) < tolerance
                _assert_top(sample.top_logprobs, logprobs[length - 1 :], tolerance)
            if output.prompt_token_logprobs is not None:
                assert len(output.prompt_token_logprobs) == len(output.prompt_top_logprobs) == length
                assert output.prompt_token_logprobs[0] is None
                if length > 1:
                    assert error(output.prompt_token_logprobs[1:], of_tokens[: length - 1]) < tolerance
                    _assert_top(output.prompt_top_logprobs[1:], logprobs[: length - 1], tolerance)
            for layer, rows in sample.hidden_states.items():
                truth = full.hidden_states[layer][0].cpu()
                assert rows.shape == truth.shape
                assert ((rows - truth).norm(dim=1) / truth.norm(dim=1)).max() < tolerance, f"layer {layer}"


def _assert_top(tops, logprobs, tolerance):
    assert len(tops) == len(logprobs)
    if tops[0]:
        values = [list(top.values()) for top in tops]
        named = torch.tensor([list(top) for top in tops], device=logprobs.device)
        assert error(values, logprobs.topk(len(tops[0])).values) < tolerance
        assert error(values, logprobs.gather(1, named)) < tolerance


def assert_idle(llm):
    scheduler = llm.engine.scheduler
    assert not scheduler.running
    assert not scheduler.waiting
    assert all(pool.free == pool.size for pool in scheduler.pages.pools)

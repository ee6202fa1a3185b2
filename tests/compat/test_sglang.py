"""Programs written for SGLang's offline engine."""

import pytest
import torch

import twinpass.compat.sglang as sgl
from tests.support.oracle import reference_model
from tests.support.rule import default_backends, error

PARAMS = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}


@default_backends
def test_hidden_states(tiny, device):
    engine = sgl.Engine(
        model_path=tiny(), random_seed=42, return_hidden_states=True, skip_tokenizer_init=True, device=device
    )
    prompts = [[1, 2, 3], [9], list(range(70))]
    reference = reference_model(tiny())
    results = [result for _ in range(2) for result in engine.generate(input_ids=prompts, sampling_params=PARAMS)]
    for prompt, result in zip(prompts * 2, results, strict=True):
        prefill, *decode_steps = result["meta_info"]["hidden_states"]
        assert "text" not in result
        assert [prefill.shape, *(row.shape for row in decode_steps)] == [(len(prompt), 48)] + [(48,)] * 7
        expected = reference(torch.tensor([prompt + result["token_ids"][:-1]]), output_hidden_states=True)
        assert result["token_ids"] == expected.logits[0, -8:].argmax(1).tolist()
        assert error(torch.cat([prefill, torch.stack(decode_steps)]), expected.hidden_states[-1][0]) < 1e-4
    engine.shutdown()


def test_one_prompt_gives_a_dict_and_a_batch_a_list(tiny):
    with sgl.Engine(model_path=tiny(), device="cpu") as engine:
        alone = engine.generate("Hello", PARAMS)
        assert engine.generate(prompt=["Hello"], sampling_params=[PARAMS]) == [alone]
        assert engine.generate(input_ids=[1, 2], sampling_params=PARAMS)["meta_info"]["prompt_tokens"] == 2
        assert len(engine.generate("Hello", PARAMS | {"n": 3, "top_k": -1})) == 3
        stopped = engine.generate("Hello", PARAMS | {"stop_token_ids": alone["token_ids"][:1]})
    assert isinstance(alone["text"], str)
    assert "hidden_states" not in alone["meta_info"]
    assert alone["meta_info"]["finish_reason"] == {"type": "length", "length": 8}
    assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": alone["token_ids"][0]}


def test_random_seed(tiny):
    engines = [sgl.Engine(model_path=tiny(), random_seed=seed, device="cpu") for seed in (1, 1, 2)]
    first, again, other = (engine.generate("Hello", PARAMS | {"temperature": 1})["token_ids"] for engine in engines)
    assert first == again != other


def test_bad_input(tiny):
    engine = sgl.Engine(model_path=tiny(), device="cpu")
    with pytest.raises(ValueError, match="regex"):
        engine.generate("Hello", {"regex": "a+"})
    with pytest.raises(ValueError, match="either prompt or input_ids"):
        engine.generate("Hello", input_ids=[1])

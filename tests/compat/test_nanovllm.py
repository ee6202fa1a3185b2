"""Programs written for nano-vllm."""

import pytest
import torch

from tests.support.oracle import reference_model
from tests.support.rule import default_backends, error
from twinpass.compat.nanovllm import LLM, SamplingParams


@default_backends
def test_a_program_that_hooks_attention(tiny, device):
    llm = LLM(
        str(tiny()),
        enforce_eager=True,
        max_model_len=4096,
        max_num_batched_tokens=4096,
        enable_cpu_offload=False,
        dtype="float16",
        max_num_seqs=8,
        gpu_memory_utilization=0.5,
        tensor_parallel_size=1,
        kvcache_block_size=256,
        device=device,
    )
    reference = reference_model(tiny())
    seen = []
    expected = []
    llm.model_runner.model.model.layers[1].self_attn.register_forward_hook(lambda _, __, out: seen.append(out))
    reference.model.layers[1].self_attn.register_forward_hook(lambda _, __, out: expected.append(out[0][0]))
    params = SamplingParams(temperature=0.6, max_tokens=4, ignore_eos=True)
    (output,) = llm.generate([[5, 6, 7]], params, use_tqdm=False)
    assert output == {"text": llm.tokenizer.decode(output["token_ids"]), "token_ids": output["token_ids"]}
    assert [(*out.shape, out.dtype) for out in seen] == [(rows, 48, torch.float16) for rows in (3, 1, 1, 1)]
    reference(torch.tensor([[5, 6, 7, *output["token_ids"][:-1]]]))
    assert error(torch.cat(seen), expected[0]) < 0.01


def test_params_by_position_for_each_prompt(tiny):
    llm = LLM(tiny(), device="cpu")
    outputs = llm.generate(["Hello", "Bye"], [SamplingParams(1.0, 3, True), SamplingParams(ignore_eos=True)])
    assert [len(output["token_ids"]) for output in outputs] == [3, 64]
    llm.exit()
    with pytest.raises(ValueError, match="closed"):
        llm.generate(["Hello"], SamplingParams())

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.oracle import greedy, random_prompts
from tests.support.rule import default_backends, error
from twinpass import LLM


class Largest(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.nbytes = max([self.nbytes, *(t.nbytes for t in tree_leaves(result) if isinstance(t, torch.Tensor))])
        return result


@default_backends
def test_prompt_logprobs_of_8192_tokens_and_a_152k_vocabulary(tiny, device):
    shape = {"vocab_size": 151_936, "max_position_embeddings": 9000, "num_hidden_layers": 1, "hidden_size": 24}
    limits = {"max_num_batched_tokens": 8192, "max_num_seqs": 1}
    llm = LLM(tiny(), device=device, load_format="dummy", config_overrides=shape | {"initializer_range": 0.3}, **limits)
    (prompt,) = random_prompts(8192, vocab=151_936)
    with Largest() as largest:
        (output,) = llm.generate(prompt, greedy(1, prompt_logprobs=0, hidden_states=[-1]), use_tqdm=False)
    assert largest.nbytes <= 2**28  # all the logits would be 5 GB
    assert len(output.prompt_token_logprobs) == 8192
    rows = torch.tensor([0, 440, 441, 4000, 8190])
    logits = output.outputs[0].hidden_states[-1][rows] @ llm.model.lm_head.weight.cpu().T
    expected = logits.log_softmax(1)[range(5), torch.tensor(prompt)[rows + 1]]
    assert error([output.prompt_token_logprobs[row + 1] for row in rows], expected) < 1e-5

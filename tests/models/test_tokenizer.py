import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import edit_json
from twinpass import LLM
from twinpass.models.families import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("named", ["Qwen2Tokenizer", "PreTrainedTokenizerFast", "TokenizersBackend", "GPT2Tokenizer"])
def test_the_tokenizer_is_the_one_that_transformers_picks(copy, family, named):
    folder = copy(family)
    edit_json(folder / "tokenizer_config.json", tokenizer_class=named)
    ours, theirs = LLM(folder, device="cpu").tokenizer, AutoTokenizer.from_pretrained(folder)
    assert type(ours) is type(theirs)
    assert ours.backend_tokenizer.to_str() == theirs.backend_tokenizer.to_str()


def test_a_broken_tokenizer_is_named(copy):
    folder = copy()
    edit_json(folder / "tokenizer_config.json", model_max_length="long")
    with pytest.raises(ValueError, match=r"tokenizer files in .* cannot be read"):
        LLM(folder)
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer files in .* cannot be read"):
        LLM(folder)


def test_the_cpu_needs_neither_triton_nor_the_compiler_of_torch(tiny):
    program = (
        "import sys; sys.modules['triton'] = None; from twinpass import LLM, SamplingParams;"
        "LLM(sys.argv[1], device='cpu').generate('Hello', SamplingParams(max_tokens=2));"
        "print('torch._dynamo' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tiny("llama")], text=True) == "False\n"

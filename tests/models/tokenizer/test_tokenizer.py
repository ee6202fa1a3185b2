"""Loading a model's tokenizer through transformers."""

import json
import subprocess
import sys

import pytest
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer, Qwen3_5Tokenizer

from benchmarks.models import write_tokenizer
from tests.support.checkpoints import byte_tokenizer, edit_json
from tests.support.family_rows import ROWS
from twinpass import LLM
from twinpass.models.families import FAMILIES


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.in_transformers])
@pytest.mark.parametrize("named", ["Qwen2Tokenizer", "PreTrainedTokenizerFast", "TokenizersBackend", "GPT2Tokenizer"])
def test_the_tokenizer_is_the_one_that_transformers_picks(copy, family, named):
    folder = copy(family, **next(row.tiny for row in ROWS.values() if row.model_type == family))
    edit_json(folder / "tokenizer_config.json", tokenizer_class=named)
    ours = LLM(folder, device="cpu", max_model_len=16).tokenizer
    theirs = AutoTokenizer.from_pretrained(folder)
    assert type(ours) is type(theirs)
    assert ours.backend_tokenizer.to_str() == theirs.backend_tokenizer.to_str()


def test_byte_order_marks_beside_a_vocabulary_of_real_size(copy, tmp_path):
    folder = copy()
    saved = tmp_path / "saved"
    write_tokenizer(folder)  # above 100,000 tokens, transformers reads config.json as well
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/terse.jinja").write_text("{{ messages[0].content }}")
    expected = AutoTokenizer.from_pretrained(folder)
    for file in (*folder.glob("*.json"), *folder.rglob("*.jinja")):
        file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    llm = LLM(folder, device="cpu")
    assert (llm.tokenizer.chat_template, llm.tokenizer.name_or_path) == (expected.chat_template, str(folder))
    llm.model.save_pretrained(saved)
    llm.tokenizer.save_pretrained(tmp_path / "alone")
    for tokenizer in (llm.tokenizer, *map(AutoTokenizer.from_pretrained, (saved, tmp_path / "alone"))):
        assert tokenizer.encode("Hello, 世界") == expected.encode("Hello, 世界")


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


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_byte_level_vocabulary_that_is_labelled_as_llama_2s(copy, tmp_path, family):
    folder = copy(family)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", legacy=True)
    text = "Hello big world"
    expected = byte_tokenizer().encode(text).ids
    llm = LLM(folder, device="cpu")
    llm.model.save_pretrained(tmp_path / "copied")
    llm.model.save_pretrained(tmp_path / "given", tokenizer=llm.tokenizer)
    for tokenizer in (llm.tokenizer, *(AutoTokenizer.from_pretrained(tmp_path / name) for name in ("copied", "given"))):
        assert tokenizer.encode(text) == expected
        assert tokenizer.decode(expected) == text


def test_qwen3_5s_vocabulary_keeps_combining_marks_in_its_words_although_it_is_labelled_as_qwen2s(copy, tmp_path):
    folder = copy("qwen3_5_text", **ROWS["qwen3_5"].tiny)
    alphabet = sorted(ByteLevel.alphabet())
    across_the_mark = ("ķ", "à")  # the last byte of a Hindi letter, and the first of the vowel sign after it
    vocabulary = {token: token_id for token_id, token in enumerate([*alphabet, "".join(across_the_mark)])}
    published = Qwen3_5Tokenizer(vocabulary, [across_the_mark])
    published.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    expected = published.encode("कि")
    assert len(expected) == 5

    llm = LLM(folder, device="cpu", max_model_len=16)
    llm.model.save_pretrained(tmp_path / "saved")
    assert llm.tokenizer.encode("कि") == expected
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").encode("कि") == expected


def test_a_saved_tokenizer_has_the_settings_that_transformers_4_reads(tiny, tmp_path):
    llm = LLM(tiny("llama"), device="cpu")
    llm.tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn|>"]})
    llm.model.save_pretrained(tmp_path, tokenizer=llm.tokenizer)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert "extra_special_tokens" not in settings
    assert AutoTokenizer.from_pretrained(tmp_path).all_special_tokens == llm.tokenizer.all_special_tokens

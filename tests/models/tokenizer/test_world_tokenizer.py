"""RWKV's World tokenizer, against its authors' own."""

import codecs
import json
import random

import pytest
import torch
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

from tests.support.rwkv_models import save_random, world_vocabulary
from twinpass import LLM, SamplingParams
from twinpass.engine.scheduling.detokenizer import Detokenizer
from twinpass.models.tokenizer.world import world_tokenizer


@pytest.fixture(scope="module")
def ours():
    return world_tokenizer(world_vocabulary())


@pytest.fixture(scope="module")
def theirs():
    return TRIE_TOKENIZER(str(world_vocabulary()))


def test_ids_are_the_authors(ours, theirs):
    assert ours.encode("Hello world") == [33155, 40213]
    tokens = list(theirs.idx2token.values())
    random.Random(0).shuffle(tokens)
    text = b"".join(tokens).decode(errors="ignore") + " " * 300 + "\r\n\0 [a-z]+\\ 🧑‍🚀 é"
    assert ours.encode(text) == theirs.encode(text)
    assert ours.decode(ours.encode(text)) == text


def test_streaming_and_ids_without_text(ours, theirs):
    ids = [18815, 3266, 150, 19052]
    text = Detokenizer(ours.backend_tokenizer, [], ())
    for token in [*ids, 0, 65535]:
        text.add(token)
        assert "\ufffd" not in text.text
    text.flush()
    assert text.text == theirs.decode(ids)
    assert ours.decode([0, 65535], skip_special_tokens=True) == ""


def test_the_engine_takes_a_vocabulary_as_windows_saves_it(tmp_path, ours):
    folder = save_random(tmp_path / "model", vocab_size=65536)
    file = tmp_path / "words.txt"
    file.write_bytes(codecs.BOM_UTF8 + world_vocabulary().read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    llm = LLM(folder, device="cpu", max_num_seqs=1, tokenizer=file)
    params = SamplingParams(max_tokens=20, seed=0)
    assert llm.tokenizer.get_vocab() == ours.get_vocab()
    output = llm.chat([{"role": "user", "content": "你好"}], params, use_tqdm=False)[0]
    assert output.prompt == "User: 你好\n\nAssistant:"
    assert "".join(llm.stream(output.prompt, params)) == output.outputs[0].text != ""


@pytest.mark.parametrize("line", ["1 print('x') 1", "1 'a' + 'b' 2", "1 'ab' 3", "1 'a', 'b' 2", "'a' 1"])
def test_a_bad_line_is_named_and_never_run(tmp_path, line, capsys):
    (tmp_path / "words.txt").write_text(f"2 'b' 1\n{line}\n")
    with pytest.raises(ValueError, match=r"words\.txt, line 2"):
        world_tokenizer(tmp_path / "words.txt")
    assert not capsys.readouterr().out


def test_a_cut_vocabulary_is_refused(tmp_path):
    (tmp_path / "words.txt").write_text("1 'a' 1\n")
    with pytest.raises(ValueError, match="not a whole World vocabulary"):
        world_tokenizer(tmp_path / "words.txt")


def test_a_blank_line_as_the_end_token(tmp_path, theirs):
    """As fla-hub's folders have it. Only the vocabulary's first 3,400 tokens are kept."""
    folder = save_random(tmp_path / "model", vocab_size=3401)
    lines = world_vocabulary().read_bytes().splitlines(keepends=True)
    (folder / world_vocabulary().name).write_bytes(b"".join(lines[:3400]))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "RwkvTokenizer", "eos_token": "\n\n"}))
    (blank_line,) = theirs.encode("\n\n")
    llm = LLM(folder, device="cpu")
    llm.model.save_pretrained(tmp_path / "saved", tokenizer=llm.tokenizer)
    for llm in (LLM(folder, device="cpu"), LLM(tmp_path / "saved", device="cpu")):
        llm.model.lm_head.register_forward_hook(
            lambda _, __, logits: logits.index_fill(1, torch.tensor(blank_line), 99)
        )
        answer = llm.generate("a", SamplingParams(temperature=0, max_tokens=4))[0].outputs[0]
        assert (answer.token_ids, answer.finish_reason) == ([blank_line], "stop")
        assert llm.tokenizer.encode("a\n\n\nb") == theirs.encode("a\n\n\nb")

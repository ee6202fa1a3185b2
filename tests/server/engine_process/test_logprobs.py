"""The bytes and text offsets of tokens, for each kind of vocabulary."""

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.support.checkpoints import SMOLLM, sentencepiece
from tests.support.rwkv_models import world_vocabulary
from twinpass.models.tokenizer.world import world_tokenizer
from twinpass.server.engine_process.logprobs import LogprobFormatter, TokenBytes


@pytest.mark.parametrize("name", ["world", pytest.param(SMOLLM, marks=pytest.mark.hub)])
def test_the_bytes_of_the_tokens_join_to_the_text(name):
    tokenizer = world_tokenizer(world_vocabulary()) if name == "world" else AutoTokenizer.from_pretrained(name)
    text = f"Naïve\t𓀀 雪人\n  🙂{tokenizer.eos_token}."
    assert b"".join(map(TokenBytes(tokenizer).bytes_of, tokenizer.encode(text))) == text.encode()


def test_offsets_without_a_first_space_and_with_an_id_that_has_no_token():
    formatter = LogprobFormatter(TokenBytes(PreTrainedTokenizerFast(tokenizer_object=sentencepiece())))
    token_ids = [257, *"世".encode(), 999, 257]
    entries = formatter.format(token_ids, [-float("inf")] * 6, [None] * 6, prompt_text="world世 world")
    assert [entry.token for entry in entries] == [b" world", b"\xe4", b"\xb8", b"\x96", b"token_id:999", b" world"]
    assert [entry.offset for entry in entries] == [0, 5, 5, 5, 6, 6]
    assert entries[0].logprob == -9999

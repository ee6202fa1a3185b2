"""Models of real shapes with random weights, and the requests that they serve."""

import json
import random
import string
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from twinpass import SamplingParams
from twinpass.models.tokenizer.world import CHAT_TEMPLATE

_QWEN3 = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936, "max_position_embeddings": 40_960}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
_EXPERTS = {
    **{"model_type": "qwen3_moe", "num_key_value_heads": 4, "moe_intermediate_size": 768},
    **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
}
QWEN3: dict[str, dict[str, Any]] = {
    "0.6B": _QWEN3 | dict(zip(_SIZES, (1024, 3072, 28, 16, True), strict=True)),
    "8B": _QWEN3 | dict(zip(_SIZES, (4096, 12_288, 36, 32, False), strict=True)),
    "30B-A3B": _QWEN3 | dict(zip(_SIZES, (2048, 6144, 48, 32, False), strict=True)) | _EXPERTS,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 8192, "rope_theta": 500_000.0}
LLAMA: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": dict(zip(_SIZES, (4096, 14_336, 32, 32, False), strict=True))
    | {"num_key_value_heads": 8, "vocab_size": 128_256, "max_position_embeddings": 131_072, "rope_parameters": _LLAMA3},
    "SmolLM2": dict(zip(_SIZES, (576, 1536, 30, 9, True), strict=True))
    | {"num_key_value_heads": 3, "vocab_size": 49_152, "max_position_embeddings": 8192},
}


class Workload(NamedTuple):
    prompts: list[list[int]]
    lengths: list[int]

    def params(self, **more: Any) -> list[SamplingParams]:
        return [SamplingParams(temperature=0.6, max_tokens=n, ignore_eos=True, **more) for n in self.lengths]


def many_requests() -> Workload:
    """The draws of nano-vllm's benchmark: 142,827 tokens in and 133,966 out."""
    draw = random.Random(0).randint
    prompts = [[draw(0, 10_000) for _ in range(draw(100, 1024))] for _ in range(256)]
    return Workload(prompts, [draw(100, 1024) for _ in prompts])


def one_request() -> Workload:
    return Workload([random.Random(0).choices(range(10_000), k=128)], [512])


def write_config(folder: Path, size: str, **changes: Any) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    shape = {"model_type": "llama"} | LLAMA[size] if size in LLAMA else {"model_type": "qwen3"} | QWEN3[size]
    config = {"dtype": "bfloat16", "transformers_version": "5.17.0", **shape, **changes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(folder: Path) -> None:
    """A made-up byte-level BPE of Qwen's size, so that loading it and decoding text are part of what is timed."""
    from tokenizers import pre_tokenizers
    from transformers import Qwen2Tokenizer

    letters = string.ascii_letters + string.digits
    words = ("".join(word) for length in (2, 3) for word in product(letters, repeat=length))
    merged = list(islice(words, _QWEN3["vocab_size"] - 300))
    vocab = {token: i for i, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), *merged])}
    merges = [(word[:-1], word[-1]) for word in merged]
    Qwen2Tokenizer(vocab=vocab, merges=merges, chat_template=CHAT_TEMPLATE).save_pretrained(folder)

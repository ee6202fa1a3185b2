"""The configs of real models, which the benchmarks fill with random weights, and the requests that they serve."""

import json
import random
import string
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from twinpass.models.tokenizer.world import CHAT_TEMPLATE

_QWEN3_COMMON = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936, "max_position_embeddings": 40_960}
QWEN3: dict[str, dict[str, Any]] = {
    "0.6B": {
        **_QWEN3_COMMON,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    },
    "4B": {
        **_QWEN3_COMMON,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "tie_word_embeddings": True,
    },
    "8B": {
        **_QWEN3_COMMON,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "tie_word_embeddings": False,
    },
    "30B-A3B": {
        **_QWEN3_COMMON,
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "tie_word_embeddings": False,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}
LLAMA: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": {
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": False,
        "vocab_size": 128_256,
        "max_position_embeddings": 131_072,
        "rope_parameters": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
            "rope_theta": 500_000.0,
        },
    },
    "SmolLM2": {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
        "vocab_size": 49_152,
        "max_position_embeddings": 8192,
    },
}
# Each is the `text_config` of a multimodal model, as it is published and as vLLM needs it.
QWEN3_5: dict[str, dict[str, Any]] = {
    "Qwen3.5-9B": {
        "model_type": "qwen3_5_text",
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "mamba_ssm_dtype": "float32",
        "tie_word_embeddings": False,
        "vocab_size": 248_320,
        "max_position_embeddings": 32_768,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000.0,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    },
}

TEMPERATURE = 0.6
TokenCount = int | tuple[int, int]  # a fixed count, or the inclusive bounds of a uniform draw


class Workload(NamedTuple):
    """A batch of requests: the token ids of each prompt, and how many tokens each must generate."""

    prompts: list[list[int]]
    output_lengths: list[int]

    def sampling_options(self, **extra: Any) -> list[dict[str, Any]]:
        """Return the keywords of each request's `SamplingParams`, which twinpass and vLLM spell alike."""
        return [
            dict(temperature=TEMPERATURE, max_tokens=length, ignore_eos=True, **extra) for length in self.output_lengths
        ]


def draw_requests(count: int, tokens_in: TokenCount, tokens_out: TokenCount) -> Workload:
    """Draw `count` requests of random token ids. The seed is fixed, so equal arguments give equal requests."""
    rng = random.Random(0)

    def draw_length(tokens: TokenCount) -> int:
        return tokens if isinstance(tokens, int) else rng.randint(*tokens)

    prompts = [[rng.randint(0, 10_000) for _ in range(draw_length(tokens_in))] for _ in range(count)]
    return Workload(prompts, [draw_length(tokens_out) for _ in prompts])


def many_requests() -> Workload:
    """Return the 256 requests of nano-vllm's benchmark, which have 142,827 tokens in and 133,966 out."""
    return draw_requests(256, tokens_in=(100, 1024), tokens_out=(100, 1024))


def one_request() -> Workload:
    """Return a single request with 128 tokens in and 512 out."""
    return Workload([random.Random(0).choices(range(10_000), k=128)], [512])


def write_config(folder: Path, size: str, **changes: Any) -> Path:
    """Write the bf16 `config.json` of a key of the tables above, with `changes` applied, and return the folder."""
    config: dict[str, Any] = {"dtype": "bfloat16", "transformers_version": "5.17.0"}
    if size in LLAMA:
        config |= {"model_type": "llama"} | LLAMA[size] | changes
    elif size in QWEN3_5:
        text_config = {"dtype": "bfloat16"} | QWEN3_5[size] | changes
        config |= {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
        config |= {"text_config": text_config}
    else:
        architecture = "Qwen3MoeForCausalLM" if "num_experts" in QWEN3[size] else "Qwen3ForCausalLM"
        config |= {"model_type": "qwen3", "architectures": [architecture]} | QWEN3[size] | changes
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(folder: Path) -> None:
    """Write a made-up byte-level BPE of Qwen's size, so that loading it and decoding text are part of what is timed."""
    from tokenizers import pre_tokenizers
    from transformers import Qwen2Tokenizer

    letters = string.ascii_letters + string.digits
    all_words = ("".join(word) for length in (2, 3) for word in product(letters, repeat=length))
    words = list(islice(all_words, _QWEN3_COMMON["vocab_size"] - 300))  # The rest is for bytes and special tokens.
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    merges = [(word[:-1], word[-1]) for word in words]
    Qwen2Tokenizer(vocab=vocab, merges=merges, chat_template=CHAT_TEMPLATE).save_pretrained(folder)

"""Tiny random checkpoints, written by transformers."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCAB, EOS = 260, 256  # 256 bytes, two special tokens, and two ids that the tokenizer lacks
TINY = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,  # not hidden / heads
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
}
MULTIPLIERS = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
# What a family's tiny config needs beyond TINY. Give each entry a value that has an effect, or its loss goes unseen.
FAMILY_ENTRIES = {
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "norm_topk_prob": True},
    "granitemoe": {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 20, **MULTIPLIERS},
}
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>{{ speaker | default('assistant') }}:{% endif %}"
)


def byte_tokenizer():
    """Build a tokenizer with one token for each byte, so every CJK character and emoji spans several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: token_id for token_id, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|turn|>"])
    return tokenizer


def perturb(model, gain=1.5):
    """Draw every weight and stored buffer anew. Norm weights of one and biases of zero would hide a dropped term."""
    for name, weight in model.state_dict(keep_vars=True).items():
        if name == "lm_head.weight" and weight is model.get_input_embeddings().weight:
            continue
        if weight.ndim > 1:
            weight.data.normal_(0, gain * weight.shape[-1] ** -0.5)
        elif name.endswith("A_log"):  # Some heads must remember the whole sequence, or a lost state goes unseen.
            weight.data.copy_(torch.linspace(-5, 1, len(weight)))
        else:
            is_around_zero = name.endswith("bias") or (name.endswith("weight") and not weight.any())
            weight.data.normal_(0 if is_around_zero else 1, 0.2)
    return model


def save_tiny(folder, family, shard=None, tokenizer=True, **config):
    """Save a seeded model of transformers' with the `TINY` sizes. `shard` is the largest size of a file."""
    entries = TINY | FAMILY_ENTRIES.get(family, {}) | config
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **entries))
        perturb(model)
    if shard:
        model.save_pretrained(folder, max_shard_size=shard)
    else:
        model.save_pretrained(folder)
    if tokenizer:
        fast = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="<|end|>", chat_template=TEMPLATE)
        fast.save_pretrained(folder)
    return folder


def edit_json(file, *drop, **changes):
    """Rewrite a JSON object without the keys in `drop`, and with `changes`."""
    content = {key: value for key, value in json.loads(file.read_text()).items() if key not in drop}
    file.write_text(json.dumps(content | changes))


def in_layout(state, layout):
    """Return a copy of a state dict with its experts "stacked", "per expert", or "fused" as in qwen3_moe_fused."""
    weights = {}
    for name, value in state.items():
        block, _, parameter = name.partition(".experts.")
        if not parameter or layout == "stacked":
            weights[name] = value
            continue
        if parameter == "down_proj":
            stacks = {"down_proj": value}
        else:
            gate, up = value.chunk(2, 1)
            stacks = {"gate_proj": gate, "up_proj": up}
        for projection, stack in stacks.items():
            if layout == "fused":
                weights[f"{block}.{projection}.weight"] = stack
            else:
                for expert, matrix in enumerate(stack):
                    weights[f"{block}.experts.{expert}.{projection}.weight"] = matrix
    return {name: value.clone(memory_format=torch.contiguous_format) for name, value in weights.items()}


def sentencepiece():
    """Build a tokenizer of Llama 2's kind.

    It has a mark for spaces, which the start of a text drops, and bytes for what has no token.
    """
    vocab = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁Hello", "▁world", "!"]
    tokenizer = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(vocab)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer

"""The `.pth` files of RWKV's authors, which hold tensors and no config."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ...checkpoint import pth
from ..common.defaults import Config, Entries
from .config import CHUNKING, DEFAULTS, interleave
from .layouts import as_pth

# The authors' code fixes these, so no file stores them.
NORM_EPS = 1e-5
GROUP_NORM_EPS = 64e-5

# A part of a tensor's name, and the model that has such a tensor.
_OTHER_MODELS = {
    "ffn.s_emb": "RWKV-7 with DeepEmbed",
    "att.time_maa_x": "RWKV-6",
    "att.time_faaaa": "RWKV-5",
    "att.time_first": "RWKV-4",
}
# The first block has no gate on its values, but the authors' trainer stores one and expects one.
_UNUSED_VALUE_GATE = re.compile(r"(rwkv\.)?blocks\.0\.att\.v[012]")
_FIRST_A_GATE = re.compile(r"(rwkv\.)?blocks\.0\.att\.a[012]")


def read_pth(file: Path) -> dict[str, Tensor]:
    """Map the tensors that an RWKV-7 or RWKV-X uses, by their names in the file. Other RWKVs are refused."""
    # The trainer's wrappers leave this prefix.
    stored = {name.removeprefix("_forward_module."): tensor for name, tensor in pth.read(file).items()}
    for mark, model in _OTHER_MODELS.items():
        for name in stored:
            if mark in name:
                raise ValueError(f"{file} is {model} (it has {name}); twinpass runs RWKV-7 and RWKV-X")
    return {name: tensor for name, tensor in stored.items() if not _UNUSED_VALUE_GATE.fullmatch(name)}


def infer_pth_config(file: Path) -> Entries:
    """Return the config entries that the names and shapes of the file's tensors imply."""
    stored = {name.removeprefix("rwkv."): tensor for name, tensor in read_pth(file).items()}

    def matrix_shape(name: str) -> torch.Size:
        if name not in stored or stored[name].ndim != 2:
            raise ValueError(f"{file} has no matrix {name}, so it is not an RWKV-7 or RWKV-X checkpoint")
        return stored[name].shape

    def count_blocks(prefix: str) -> int:
        return len({name.split(".")[1] for name in stored if name.startswith(prefix)})

    vocab_size, hidden_size = matrix_shape("emb.weight")
    rwkv_blocks = count_blocks("blocks.")
    attention_blocks = count_blocks("moba.")
    return {
        "model_type": "rwkv7",
        "dtype": stored["emb.weight"].dtype,
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_hidden_layers": rwkv_blocks + attention_blocks,
        "decay_low_rank_dim": matrix_shape("blocks.0.att.w1")[1],
        "a_low_rank_dim": matrix_shape("blocks.0.att.a1")[1],
        "v_low_rank_dim": matrix_shape("blocks.1.att.v1")[1] if rwkv_blocks > 1 else DEFAULTS["v_low_rank_dim"],
        "gate_low_rank_dim": matrix_shape("blocks.0.att.g1")[1],
        "head_dim": matrix_shape("blocks.0.att.r_k")[1],
        "intermediate_size": matrix_shape("blocks.0.ffn.key.weight")[0],
        "norm_first": "blocks.0.ln0.weight" in stored,
        "norm_eps": NORM_EPS,
        "group_norm_eps": GROUP_NORM_EPS,
        "moba_layers": interleave(rwkv_blocks, attention_blocks),
        "moba_intermediate_size": matrix_shape("moba.0.ffn.key.weight")[0] if attention_blocks else None,
    }


def warn_of_assumed_chunking(file: Path, overrides: Entries) -> None:
    """Warn unless the user has given the chunking of an RWKV-X, which its file does not store."""
    assumed = ", ".join(f"{name}={value}" for name, value in CHUNKING.items() if name not in overrides)
    if assumed:
        # The level is that of the caller of `load_model` or `LLM`.
        warnings.warn(f"{file} does not store its chunking, so {assumed} is assumed; give your own", stacklevel=6)


def write_pth(weights: Mapping[str, Tensor], config: Config, file: Path) -> None:
    """Write the weights in the authors' layout. A model that the file's readers would run differently is refused."""
    expect_interleave(config, "a .pth file stores no order of blocks; use save_pretrained, or give the model")
    implied = {"norm_eps": NORM_EPS, "group_norm_eps": GROUP_NORM_EPS, "norm_bias": True}
    for name, value in implied.items():
        if abs(getattr(config, name) - value) > 1e-12:
            raise ValueError(f"a .pth file implies {name}={value}, not {getattr(config, name)}; use save_pretrained")
    views = as_pth(weights, config.moba_layers)
    pth.write(views | _unused_value_gate(views), file)


def expect_interleave(config: Config, reason: str) -> None:
    """Refuse a model whose attention blocks are not where the authors put them. `reason` goes into the message."""
    attention_blocks = len(config.moba_layers)
    rwkv_blocks = config.num_hidden_layers - attention_blocks
    if attention_blocks > rwkv_blocks or config.moba_layers != interleave(rwkv_blocks, attention_blocks):
        raise ValueError(f"moba_layers={config.moba_layers} does not fit: {reason} the authors' interleave")


def _unused_value_gate(views: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return zeros for the first block's value gate, shaped as the second block's, or else as its own gate `a`."""
    zeros = {}
    for name, view in views.items():
        if _FIRST_A_GATE.fullmatch(name):
            template = views.get(name.replace(".0.att.a", ".1.att.v"), view)
            zeros[name.replace("att.a", "att.v")] = torch.zeros(template.shape, dtype=template.dtype, device="cpu")
    return zeros

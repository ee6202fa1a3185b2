"""Tiny RWKV models: from a config, and as a `.pth` file written from the authors' format alone."""

import importlib.util
import json
from pathlib import Path

import torch

from twinpass import load_model
from twinpass.models.families.rwkv.config import RANKS

TINY = {
    "model_type": "rwkv7",
    "vocab_size": 300,
    "hidden_size": 32,
    "head_dim": 16,
    "num_hidden_layers": 2,
    "intermediate_size": 40,
    **dict(zip(RANKS, (5, 6, 7, 8), strict=True)),
}
# These entries make the tiny model an RWKV-X that drops chunks.
SPARSE = {"num_hidden_layers": 3, "moba_layers": [1], "moba_chunk_size": 4, "moba_past_chunks": 1}


def world_vocabulary():
    """Return the path of the World vocabulary that the package `rwkv` ships."""
    return Path(importlib.util.find_spec("rwkv").origin).with_name("rwkv_vocab_v20230424.txt")


def write_config(folder, **config):
    """Write the `TINY` config, with these entries replaced, into a folder."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(TINY | config))
    return folder


def save_random(folder, **config):
    """Save a tiny model in which no weight is zero or one, so that no dropped term can hide."""
    model = load_model(write_config(folder, **config), device="cpu", load_format="dummy", rwkv_init="random")
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 or name.endswith("r_k"):
            weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    return folder


def authors_tensors(blocks=2, attention=0, width=128, head=64, vocabulary=100):
    """Draw the tensors of a `.pth` file with this many RWKV blocks and attention blocks."""

    def block_shapes(prefix, recurrent):
        shapes = {f"{norm}.{part}": [width] for norm in ("ln1", "ln2") for part in ("weight", "bias")}
        shapes |= {f"att.{name}.weight": [width, width] for name in ("receptance", "key", "value", "output")}
        shapes |= {"ffn.x_k": [1, 1, width], "ffn.key.weight": [4 * width, width]}
        shapes["ffn.value.weight"] = [width, 4 * width]
        if recurrent:
            vectors = ("x_r", "x_w", "x_k", "x_v", "x_a", "x_g", "w0", "a0", "v0", "k_k", "k_a")
            shapes |= {f"att.{name}": [1, 1, width] for name in vectors}
            shapes |= {"att.r_k": [width // head, head], "att.ln_x.weight": [width], "att.ln_x.bias": [width]}
            for gate, rank in {"w": 8, "a": 12, "v": 4, "g": 16}.items():
                shapes |= {f"att.{gate}1": [width, rank], f"att.{gate}2": [rank, width]}
        return {prefix + name: shape for name, shape in shapes.items()}

    shapes = {"emb.weight": [vocabulary, width], "head.weight": [vocabulary, width]}
    shapes |= {f"{norm}.{part}": [width] for norm in ("blocks.0.ln0", "ln_out") for part in ("weight", "bias")}
    for number in range(blocks):
        shapes |= block_shapes(f"blocks.{number}.", recurrent=True)
    if attention:
        shapes = {f"rwkv.{name}": shape for name, shape in shapes.items()}
    for number in range(attention):
        shapes |= block_shapes(f"moba.{number}.", recurrent=False)
    return {name: torch.randn(shape) * (0.1 if len(shape) == 2 else 0.5) for name, shape in shapes.items()}

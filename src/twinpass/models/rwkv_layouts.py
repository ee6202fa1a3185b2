"""Our RWKV tensors as files store them. Each layout gives views, so it serves both reading and writing."""

import re
from collections.abc import Mapping

from torch import Tensor

from .checkpoint.files import EMBEDDING, HEAD
from .families import Config

_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
_FLA = (
    *((r"\.ln0\.", ".pre_norm."), (r"\.ln1\.", ".attn_norm."), (r"\.ln2\.", ".ffn_norm."), (r"\.ln_x\.", ".g_norm.")),
    (r"\.att\.([rkvo])(?:eceptance|ey|alue|utput)\.", r".att.\1_proj."),
    (r"\.([wav])0$", r".\1_lora.lora.2.bias"),
    (r"\.([wavg])1\.", r".\1_lora.lora.0."),
    (r"\.([wavg])2\.", r".\1_lora.lora.2."),
    *((r"\.att\.", ".attn."), (r"\.embed_tokens\.", ".embeddings.")),
)


def as_fla(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """flash-linear-attention's layout, which RWKV-X's attention blocks follow too."""
    views = {}
    for name, tensor in tensors.items():
        view = tensor.detach()[None, None] if ".att.x_" in name else tensor.detach()
        for pattern, replacement in _FLA:
            name = re.sub(pattern, replacement, name)
        views[name] = view
    return views


def as_pth(tensors: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    """The authors' layout."""
    attention, views = config.moba_layers, {}
    prefix = "rwkv." if attention else ""
    for name, tensor in tensors.items():
        view, match = tensor.detach(), _LAYER.fullmatch(name)
        if match is None:
            key = {EMBEDDING: "emb.weight", HEAD: "head.weight"}.get(name, name.replace("model.norm", "ln_out"))
            views[prefix + key] = view
            continue
        number, own = int(match[1]), match[2]
        before = sum(place < number for place in attention)
        if re.fullmatch(r"att\.[wavg][12]\.weight", own):
            own, view = own.removesuffix(".weight"), view.T
        elif view.ndim == 1 and not own.endswith(("weight", "bias")):
            view = view[None, None]
        views[f"moba.{before}.{own}" if number in attention else f"{prefix}blocks.{number - before}.{own}"] = view
    return views


def without_attention(tensors: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Those that an RWKV-X has from the RWKV-7 that it expands, under their names there."""
    kept = {}
    for name, tensor in tensors.items():
        if match := _LAYER.fullmatch(name):
            number, own = int(match[1]), match[2]
            if number in config.moba_layers and not own.startswith("ln0."):
                continue
            name = f"model.layers.{number - sum(place < number for place in config.moba_layers)}.{own}"
        kept[name] = tensor
    return kept

"""Our RWKV tensors as files store them. Each layout gives views, so it serves both reading and writing."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor

from ...checkpoint.files import EMBEDDING, HEAD

LAYER_WEIGHT = re.compile(r"model\.layers\.(\d+)\.(.*)")  # the layer's number, and the weight's name inside the layer

# Applied in this order, these turn our names into flash-linear-attention's.
_FLA_SUBSTITUTIONS = (
    (r"\.ln0\.", ".pre_norm."),
    (r"\.ln1\.", ".attn_norm."),
    (r"\.ln2\.", ".ffn_norm."),
    (r"\.ln_x\.", ".g_norm."),
    (r"\.att\.([rkvo])(?:eceptance|ey|alue|utput)\.", r".att.\1_proj."),
    (r"\.([wav])0$", r".\1_lora.lora.2.bias"),
    (r"\.([wavg])1\.", r".\1_lora.lora.0."),
    (r"\.([wavg])2\.", r".\1_lora.lora.2."),
    (r"\.att\.", ".attn."),
    (r"\.embed_tokens\.", ".embeddings."),
)
_FUSED_MIXES = "rwkvag"  # the order of the rows of `attn.x_x`
_PTH_NAMES = {EMBEDDING: "emb.weight", HEAD: "head.weight"}


def as_fla(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return views in flash-linear-attention's layout, which RWKV-X's attention blocks follow too.

    It stores the token shift's mixes of time mixing as `[1, 1, hidden]`.
    """
    views = {}
    for name, weight in weights.items():
        stored_name = name
        for pattern, replacement in _FLA_SUBSTITUTIONS:
            stored_name = re.sub(pattern, replacement, stored_name)
        views[stored_name] = weight.detach()[None, None] if ".att.x_" in name else weight.detach()
    return views


def fused_mix_rows(name: str) -> list[str]:
    """Return the names of the mixes that early versions of flash-linear-attention stack as `attn.x_x [6, hidden]`.

    The list is empty for a tensor of any other name.
    """
    return [name.removesuffix("x") + letter for letter in _FUSED_MIXES] if name.endswith(".attn.x_x") else []


def as_pth(weights: Mapping[str, Tensor], moba_layers: Sequence[int]) -> dict[str, Tensor]:
    """Return views in the authors' layout.

    It stores the low-rank factors transposed, and bare vectors as `[1, 1, hidden]`. An RWKV-X numbers its attention
    blocks apart, under `moba.`, and has all else under `rwkv.`.
    """
    prefix = "rwkv." if moba_layers else ""
    views = {}
    for name, weight in weights.items():
        view = weight.detach()
        match = LAYER_WEIGHT.fullmatch(name)
        if match is None:
            views[prefix + _PTH_NAMES.get(name, name.replace("model.norm", "ln_out"))] = view
            continue
        layer = int(match[1])
        local_name = match[2]
        if re.fullmatch(r"att\.[wavg][12]\.weight", local_name):
            local_name = local_name.removesuffix(".weight")
            view = view.T
        elif view.ndim == 1 and not local_name.endswith(("weight", "bias")):
            view = view[None, None]
        attention_before = _count_below(moba_layers, layer)
        block = f"moba.{attention_before}" if layer in moba_layers else f"{prefix}blocks.{layer - attention_before}"
        views[f"{block}.{local_name}"] = view
    return views


def without_attention(weights: Mapping[str, Tensor], moba_layers: Sequence[int]) -> dict[str, Tensor]:
    """Return the weights that an RWKV-X takes from the RWKV-7 that it expands, under their names there."""
    kept = {}
    for name, weight in weights.items():
        match = LAYER_WEIGHT.fullmatch(name)
        if match is None:
            kept[name] = weight
            continue
        layer = int(match[1])
        local_name = match[2]
        # The norm of the embeddings belongs to layer 0, whichever kind of block that is.
        if layer not in moba_layers or local_name.startswith("ln0."):
            kept[f"model.layers.{layer - _count_below(moba_layers, layer)}.{local_name}"] = weight
    return kept


def _count_below(moba_layers: Sequence[int], layer: int) -> int:
    return len([moba_layer for moba_layer in moba_layers if moba_layer < layer])

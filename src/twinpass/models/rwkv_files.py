"""RWKV weights from either layout, and back to the authors'."""

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

from .checkpoint import files as checkpoints
from .checkpoint import pth
from .checkpoint.expert_layouts import Piece
from .checkpoint.files import HEAD
from .checkpoint.source import Source, read_json
from .families import Config
from .rwkv_config import interleave
from .rwkv_init import initial
from .rwkv_layouts import as_fla, as_pth, without_attention


def read_weights(
    source: Source, config: Config, wanted: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Attention blocks that the config adds to an RWKV-7 start with zero outputs, so they change nothing."""
    folder, mapped = source.fetch_weights(), pth.read(source.config_file) if source.is_pth else {}
    stored = {} if source.is_pth else checkpoints.read_headers(folder)
    if config.tie_word_embeddings and not source.is_pth and HEAD not in stored:
        wanted = {name: tensor for name, tensor in wanted.items() if name != HEAD}
    if source.is_pth:
        has_attention = any(key.startswith("moba.") for key in mapped)
    else:
        has_attention = bool(read_json(source.config_file).get("moba_layers"))

    def views(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        own, layout = tensors, config
        if not has_attention:
            own, layout = without_attention(tensors, config), SimpleNamespace(moba_layers=[])
        return as_pth(own, layout) if source.is_pth else as_fla(own)

    if source.is_pth and has_attention:
        _expect_interleave(config, "a .pth file has")
    shapes = {key: tuple(entry.shape) for key, entry in (mapped or stored).items()}
    if faults := checkpoints.describe_mismatches(
        shapes, {key: tuple(view.shape) for key, view in views(wanted).items()}
    ):
        raise ValueError(f"the weights in {source.config_file if mapped else folder} do not fit the model; {faults}")
    tensors = {name: torch.empty(like.shape, dtype=dtype, device=device) for name, like in wanted.items()}
    places = views(tensors)
    for key, tensor in mapped.items():
        places[key].copy_(tensor)
    checkpoints.read_tensors(stored, {key: Piece(key) for key in stored}, places, {})
    filled = {view.data_ptr() for view in places.values()}
    added = {name: tensor for name, tensor in tensors.items() if tensor.data_ptr() not in filled}
    recipe = SimpleNamespace(**config.to_dict() | {"rwkv_init": "authors"})
    return tensors | dict(initial(recipe, added, device, dtype))


def write_pth(state: Mapping[str, Tensor], config: Config, file: Path) -> None:
    """Refuses a model that the file's readers would run differently."""
    _expect_interleave(config, "a .pth file stores no order of blocks; use save_pretrained, or give the model")
    implied = {"norm_eps": pth.NORM_EPS, "group_norm_eps": pth.GROUP_NORM_EPS, "norm_bias": True}
    for name, value in implied.items():
        if abs(getattr(config, name) - value) > 1e-12:
            raise ValueError(f"a .pth file implies {name}={value}, not {getattr(config, name)}; use save_pretrained")
    pth.write(as_pth(state, config), file)


def _expect_interleave(config: Config, why: str) -> None:
    count = len(config.moba_layers)
    blocks = config.num_hidden_layers - count
    if count > blocks or config.moba_layers != interleave(blocks, count):
        raise ValueError(f"moba_layers={config.moba_layers} does not fit: {why} the authors' interleave")

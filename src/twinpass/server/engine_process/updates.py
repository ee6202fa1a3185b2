"""Reading the files of an update of the weights, and checking them before the engine is stopped for it.

The tensors stay mapped from their files, so an update of any size takes no more memory than its largest weight.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...engine.core import Engine
from ...layers.quantized import float_shapes
from ...models import CausalLM
from ...models.checkpoint.files import Destination, describe_mismatches
from ...models.families import family_of


def float32_bytes(model: CausalLM) -> int:
    """Return the size of all the model's weights in float32, where a tied one counts under each of its names."""
    return 4 * sum(weight.numel() for weight in _weights_without_values(model).values())


def read_update(engine: Engine, files: Sequence[Path]) -> dict[str, Tensor]:
    """Return the tensors of safetensors files as `update_weights` takes them, or raise `ValueError`.

    They may be named as the model's parameters are, or as in a float checkpoint. The files' folder serves as scratch.
    """
    model = engine.whole_model
    weights = _weights_without_values(model)
    tensors = _undo_saved_layout(model, weights, _map_tensors(model, files))
    tensors = _join_pieces(model, weights, tensors, scratch=files[0].parent)
    engine.check_weights(tensors)
    for name, tensor in tensors.items():
        _check_values(name, tensor, weights[name].dtype)
    return tensors


def _weights_without_values(model: CausalLM) -> dict[str, Tensor]:
    """Return a tensor on the meta device for each name that an update may have."""
    weights = {name: torch.empty_like(weight, device="meta") for name, weight in model.state_dict().items()}
    for name, shape in float_shapes(model).items():
        weights[name] = torch.empty(shape, dtype=model.dtype, device="meta")
    return weights


def _map_tensors(model: CausalLM, files: Sequence[Path]) -> dict[str, Tensor]:
    """Return those tensors of the files that the model runs, by their names without a multimodal wrapper's."""
    names = family_of(model.config).stored_names(model.config)
    tensors: dict[str, Tensor] = {}
    for number, file in enumerate(files, start=1):
        try:
            stored = load_file(file)
        except SafetensorError as error:
            body = "the body" if len(files) == 1 else f"part {number}"
            raise ValueError(f"{body} is not a whole safetensors file ({error})") from None
        for key, tensor in stored.items():
            if names.is_unused(key) or key.endswith("rotary_emb.inv_freq"):  # as when a checkpoint is loaded
                continue
            earlier = tensors.setdefault(names.in_model(key), tensor)
            if earlier is not tensor and not (earlier.dtype == tensor.dtype and torch.equal(earlier, tensor)):
                raise ValueError(f"{key} is in the update twice, with different values")
    if not tensors:
        raise ValueError("the update has no tensor that the model runs")
    return tensors


def _undo_saved_layout(
    model: CausalLM, weights: Mapping[str, Tensor], tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Give the model's names and shapes to tensors that the family's checkpoints store under others, as RWKV's do."""
    family = family_of(model.config)
    renamed = dict(tensors)
    for name, weight in weights.items():
        ((key, saved),) = family.saved_tensors({name: weight}).items()
        if key == name or key not in tensors:
            continue
        if name in tensors:
            raise ValueError(f"{name} is in the update twice, under that name and as {key}")
        if mismatches := describe_mismatches({key: tuple(tensors[key].shape)}, {key: tuple(saved.shape)}):
            raise ValueError(f"the new weights do not fit the model; {mismatches}")
        renamed[name] = renamed.pop(key).reshape(weight.shape)
    return renamed


def _join_pieces(
    model: CausalLM, weights: Mapping[str, Tensor], tensors: Mapping[str, Tensor], scratch: Path
) -> dict[str, Tensor]:
    """Put the weights that checkpoints store under other names, as most do their experts, into the model's layout."""
    pieces_by_weight: defaultdict[str, dict[str, Destination]] = defaultdict(dict)
    for key, destination in family_of(model.config).find_destinations(weights, tensors).items():
        if key not in weights:
            pieces_by_weight[destination.parameter][key] = destination

    joined = dict(tensors)
    for number, (name, pieces) in enumerate(pieces_by_weight.items()):
        given = {key: joined.pop(key) for key in pieces if key in tensors}
        if not given:
            continue
        if name in tensors:
            raise ValueError(f"{name} is in the update twice, under that name and as {next(iter(given))}")
        given_shapes = {key: tuple(piece.shape) for key, piece in given.items()}
        wanted_shapes = {key: destination.stored_shape(weights) for key, destination in pieces.items()}
        if mismatches := describe_mismatches(given_shapes, wanted_shapes):
            raise ValueError(f"the pieces of {name} must all be in one update, and fit it; {mismatches}")
        whole = torch.empty(weights[name].shape, dtype=next(iter(given.values())).dtype)
        for key, piece in given.items():
            if piece.dtype != whole.dtype:
                raise ValueError(f"{key} is {piece.dtype}, and other pieces of {name} are {whole.dtype}")
            whole[pieces[key].part] = piece.mT if pieces[key].transposed else piece
        file = scratch / f"joined-{number}.safetensors"
        save_file({name: whole}, file)
        joined |= load_file(file)
    return joined


def _check_values(name: str, tensor: Tensor, served_dtype: torch.dtype) -> None:
    """Refuse floats that would fail every request from then on, as those of a run that has diverged do."""
    if not (served_dtype.is_floating_point and served_dtype.itemsize > 1 and tensor.numel()):  # codes have no range
        return
    if tensor.itemsize == 1:
        raise ValueError(f"{name} is {tensor.dtype}, which lacks its scales; give floats of 16 bits or more")
    if not torch.stack(tensor.aminmax()).to(served_dtype).isfinite().all():
        raise ValueError(f"{name} is not finite in {served_dtype}")

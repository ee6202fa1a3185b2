"""Sending a trainer's weights or adapter to `twinpass serve --enable-weight-updates`. It needs no extra package."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit
from urllib.request import Request, urlopen

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn

from .. import lora
from ..checks import integer
from ..lora.config import CONFIG_NAME
from ..lora.reader import WEIGHTS_NAME, find_folder
from ..models import CausalLM
from ..models.checkpoint.files import explaining_damage
from ..models.checkpoint.small_files import read_json
from .messages import ADAPTER_CONFIG_KEY

__all__ = ["push_adapter", "push_weights"]


def push_weights(
    url: str,
    weights: nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
    *,
    api_key: str | None = None,
    part_bytes: int = 256 << 20,
) -> int:
    """Overwrite some or all of the server's weights, and return the version that its answers have from now on.

    `weights` is a model, or names with tensors, which may come from a generator. They are sent in parts of about
    `part_bytes`, so the host never holds them all. The server applies all the parts at once, or raises `ValueError`
    here and applies none.
    """
    integer("part_bytes", part_bytes, 1)
    if isinstance(weights, nn.Module):
        weights = _stored_tensors(weights)
    named_tensors = weights.items() if isinstance(weights, Mapping) else weights
    update_id = _post(url, "/start_weight_update", api_key)["update_id"]
    for part in _in_parts(named_tensors, part_bytes):
        _post(url, "/update_weights", api_key, part, update_id=update_id)
    return _post(url, "/finish_weight_update", api_key, update_id=update_id)["version"]


def push_adapter(
    url: str, name: str, adapter: nn.Module | str | os.PathLike[str], *, api_key: str | None = None
) -> int:
    """Serve a LoRA adapter as the model `name`, and return the version that its answers have from now on.

    `adapter` is a model that has one, from `lora.add` or from PEFT, or an adapter's folder on this machine.
    """
    with TemporaryDirectory() as scratch:
        folder = _save_adapter(adapter, Path(scratch)) if isinstance(adapter, nn.Module) else find_folder(adapter)
        with explaining_damage(folder / WEIGHTS_NAME), safe_open(folder / WEIGHTS_NAME, "pt") as stored:
            metadata = (stored.metadata() or {}) | {ADAPTER_CONFIG_KEY: json.dumps(read_json(folder / CONFIG_NAME))}
            body = save({key: stored.get_tensor(key) for key in stored.keys()}, metadata)  # noqa: SIM118 (not a dict)
    return _post(url, "/update_adapter", api_key, body, lora_name=name)["version"]


def _stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's parameters and stored buffers. A tied weight has only its first name."""
    by_identity: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        by_identity.setdefault(id(tensor), (name, tensor))
    return dict(by_identity.values())


def _in_parts(named_tensors: Iterable[tuple[str, Tensor]], part_bytes: int) -> Iterator[bytes]:
    """Yield safetensors files that hold the tensors between them. A tensor larger than a part has one to itself."""
    part: dict[str, Tensor] = {}
    num_bytes = 0
    for name, tensor in named_tensors:
        if ".lora." in name or ".lora_" in name:
            raise ValueError(f"{name} belongs to a LoRA adapter; send that with push_adapter, or merge it first")
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta:
            raise ValueError(f"{name} must be a plain tensor with data; call full_tensor() on a sharded one")
        if part and (num_bytes + tensor.nbytes > part_bytes or name in part):
            yield save(part)
            part = {}
            num_bytes = 0
        # safetensors refuses tensors that share memory, and a generator may reuse the memory of what it has yielded.
        part[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        num_bytes += tensor.nbytes
    if not part:
        raise ValueError("there are no weights to send")
    yield save(part)


def _save_adapter(model: Any, folder: Path) -> Path:
    """Write a model's adapter, or the active one of a PEFT model, and return the folder that has its files."""
    if isinstance(model, CausalLM) or not hasattr(model, "peft_config"):
        lora.save(model, folder)
        return folder
    active = model.active_adapter
    model.save_pretrained(folder, selected_adapters=[active], save_embedding_layers=False)
    return folder if active == "default" else folder / active


def _post(url: str, route: str, api_key: str | None, body: bytes = b"", **query: str) -> dict[str, Any]:
    """Return the JSON of the server's answer. A refusal raises `ValueError`, and a failure `RuntimeError`."""
    if urlsplit(url).scheme not in ("http", "https"):
        raise ValueError(f"the server's URL must begin with http:// or https://, unlike {url!r}")
    root = url.rstrip("/").removesuffix("/v1")  # with which the URL ends that the server prints for OpenAI's clients
    request = Request(f"{root}{route}?{urlencode(query)}", body, {"Content-Type": "application/octet-stream"})
    if api_key := api_key or os.environ.get("TWINPASS_API_KEY"):
        request.add_unredirected_header("Authorization", f"Bearer {api_key}")
    try:
        with urlopen(request) as response:
            return json.load(response)
    except HTTPError as error:
        with error:
            answer = error.read().decode(errors="replace")
        error_class = ValueError if error.code < 500 else RuntimeError
        raise error_class(f"{root}{route} answered {error.code}: {answer}") from None

"""The adapters that requests name, in host memory: those read from folders, and those handed over by a program."""

import copy
import os
import threading
import uuid
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...chat import read_chat_template
from ...lora.base_quantization import warn_of_other_quantization
from ...lora.config import CONFIG_NAME
from ...lora.reader import WEIGHTS_NAME, find_folder, read_adapter
from ...lora.targets import LoRATarget, find_targets, join_gate_and_up
from ...models import CausalLM
from ...models.families import Config
from ...models.tokenizer import eos_token_ids, load_tokenizer, tokenizer_files
from ...ops import Factors
from ..scheduling.request import Adapter
from .pool import max_rank_of

AdapterName = str | os.PathLike[str] | None  # a name from `update`, a folder, a hub id, or None for the base model
AdapterNames = AdapterName | Sequence[AdapterName]


class AdapterCache:
    """Keeps every adapter that was handed over, and the `capacity` that were last read, until their files change.

    `tokenizer` is the model's, which may be None. With `read_tokenizers` off, those that adapters carry are not read.
    An adapter whose rank exceeds `max_rank` is refused. One that was trained on weights quantised otherwise than
    those of `base`, the served model or a rank's part of it, draws a warning.
    """

    def __init__(
        self,
        capacity: int,
        *,
        tokenizer: Any = None,
        read_tokenizers: bool = True,
        max_rank: int | None = None,
        base: CausalLM | None = None,
    ) -> None:
        self._capacity = capacity
        self._max_rank = max_rank
        self._base = base
        self._tokenizer = tokenizer
        self._read_tokenizers = read_tokenizers
        self._hub_folders: dict[str, Path] = {}  # the download of each hub id, which stands for it from then on
        self._lock = threading.Lock()
        self._adapters: OrderedDict[Path, Adapter] = OrderedDict()  # least recently used first
        self._handed_over: dict[str, Adapter] = {}

    def update(self, name: str, source: nn.Module, model: CausalLM) -> None:
        """Copy the adapter that `source` has, to be served on `model` under this name from now on."""
        if not isinstance(name, str) or not name:
            raise ValueError(f"an adapter's name must be a string that is not empty, not {name!r}")
        targets = find_targets(model)
        label = f"the adapter {name!r}"
        factors = _prepare_factors(label, _attached_factors(source, targets), targets, model.dtype, self._max_rank)
        folder = getattr(source, "adapter_folder", None)  # from which `lora.load` took it, with its tokenizer
        with self._lock:
            earlier = self._handed_over.get(name)
            if earlier is not None and earlier.folder == folder:
                adapter = replace(earlier, key=uuid.uuid4().bytes, factors=factors)
            else:
                adapter = self._new_adapter(uuid.uuid4().bytes, factors, folder, model.config)
            self._handed_over[name] = adapter
            if earlier is not None:
                earlier.superseded = True

    def remove(self, name: str) -> None:
        """Forget an adapter that was handed over."""
        with self._lock:
            if name not in self._handed_over:
                raise ValueError(f"no adapter was handed over as {name!r}; the names are {sorted(self._handed_over)}")
            self._handed_over.pop(name).superseded = True

    def resolve(self, names: AdapterNames, num_prompts: int, model: CausalLM) -> list[Adapter | None]:
        """Return the adapter of each prompt, given one name for all of them or one for each."""
        name_of_each: Sequence[Any] = names if isinstance(names, list | tuple) else [names] * num_prompts
        if len(name_of_each) != num_prompts:
            raise ValueError(
                f"{len(name_of_each)} adapters were given for {num_prompts} prompts; give one, or one for each"
            )
        if not all(isinstance(name, str | os.PathLike | None) for name in name_of_each):
            raise ValueError("lora must be an adapter's folder or name, None, or a list of those")
        distinct_names = [name for name in dict.fromkeys(name_of_each) if name is not None]
        handed_over = dict(self._handed_over)
        try:
            folders = {name: self._find_folder(name) for name in distinct_names if name not in handed_over}
        except FileNotFoundError as error:
            if not handed_over:
                raise
            known_names = ", ".join(map(repr, handed_over))
            raise FileNotFoundError(f"{error}. The adapters from update_adapter are {known_names}") from error
        targets = find_targets(model) if distinct_names else {}
        if any(target.module.lora is not None for target in targets.values()):
            raise ValueError("llm.model has an adapter of its own; call lora.merge on it before serving others")
        with self._lock:
            adapters = handed_over | {name: self._get(folder, targets, model) for name, folder in folders.items()}
        return [adapters.get(name) for name in name_of_each]

    def _find_folder(self, name: str | os.PathLike[str]) -> Path:
        """Return an adapter's folder. The hub is asked only the first time that it is named."""
        if Path(name).expanduser().exists():
            return find_folder(name)
        hub_id = os.fspath(name)
        if hub_id not in self._hub_folders or not (self._hub_folders[hub_id] / WEIGHTS_NAME).is_file():
            self._hub_folders[hub_id] = find_folder(name)
        return self._hub_folders[hub_id]

    def _get(self, folder: Path, targets: Mapping[str, LoRATarget], model: CausalLM) -> Adapter:
        key = _version_key(folder)
        cached = self._adapters.get(folder)
        if cached is None or cached.key != key:
            _, stored = read_adapter(folder, targets)
            factors = _prepare_factors(f"the adapter in {folder}", stored, targets, model.dtype, self._max_rank)
            warn_of_other_quantization(folder, self._base or model)
            self._adapters[folder] = self._new_adapter(key, factors, folder, model.config)
            if cached is not None:
                cached.superseded = True
        self._adapters.move_to_end(folder)
        adapter = self._adapters[folder]
        while len(self._adapters) > self._capacity:
            self._adapters.popitem(last=False)
        return adapter

    def _new_adapter(self, key: bytes, factors: dict[str, Factors], folder: Path | None, config: Config) -> Adapter:
        """Return an adapter with the tokenizer and the end tokens of its folder, if it has one."""
        if folder is None:
            return Adapter(key, factors)
        tokenizer = read_adapter_tokenizer(folder, config, self._tokenizer) if self._read_tokenizers else None
        end_ids = frozenset(eos_token_ids(folder, config, tokenizer))
        return Adapter(key, factors, tokenizer=tokenizer, eos_token_ids=end_ids, folder=folder)


def read_adapter_tokenizer(folder: Path, config: Config, model_tokenizer: Any) -> Any:
    """Return an adapter's tokenizer, or None. The model's supplies a missing vocabulary or template."""
    tokenizer = load_tokenizer(folder, config)
    if tokenizer is not None:
        tokenizer.chat_template = tokenizer.chat_template or getattr(model_tokenizer, "chat_template", None)
    elif model_tokenizer is not None and (template := read_chat_template(folder)):
        tokenizer = copy.copy(model_tokenizer)
        tokenizer.chat_template = template
    return tokenizer


def check_ranks(
    label: str, factors_by_target: Mapping[str, Factors], targets: Mapping[str, LoRATarget], max_lora_rank: int | None
) -> None:
    """Raise unless factors, with the experts' gate and up joined, fit the room that the engine keeps for an adapter."""
    for name, factors in factors_by_target.items():
        rank = factors.a.shape[-2]
        if max_lora_rank is not None and rank > max_rank_of(targets[name], max_lora_rank):
            raise ValueError(f"{label} has rank {rank} at {name}, beyond max_lora_rank={max_lora_rank}; raise that")


def _version_key(folder: Path) -> bytes:
    """Return a name for the adapter in a folder that changes whenever one of its files does."""
    names: list[str | Path] = [CONFIG_NAME, WEIGHTS_NAME, *tokenizer_files(folder)]
    files = [folder / name for name in names]
    stats = [file.stat() for file in (*files, *folder.glob("generation_config.json"))]
    versions = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return sha256(repr((folder, versions)).encode()).digest()


def _attached_factors(source: nn.Module, targets: Mapping[str, LoRATarget]) -> dict[str, Factors]:
    """Return the factors of a model's own adapter. Raise unless it has one, on weights like the served `targets`."""
    attached = {}
    for name, target in find_targets(source).items():
        if target.adapter is None:
            continue
        if name not in targets:
            raise ValueError(f"the adapter does not fit this model, which has no {name}")
        served_shape, trained_shape = list(targets[name].shape), list(target.shape)
        if served_shape != trained_shape:
            raise ValueError(
                f"the adapter does not fit this model, whose {name} is {served_shape}, not {trained_shape}"
            )
        factors = target.adapter.factors()
        for factor in (factors.a, factors.b):
            if type(factor) not in (torch.Tensor, nn.Parameter):
                raise ValueError(f"the adapter of {name} is a {type(factor).__name__}; give an unsharded model")
        attached[name] = factors
    if not attached:
        raise ValueError("the model has no adapter; call lora.add or lora.load first, or use update_weights")
    return attached


@torch.no_grad()
def _prepare_factors(
    label: str,
    factors_by_target: Mapping[str, Factors],
    targets: Mapping[str, LoRATarget],
    dtype: torch.dtype,
    max_lora_rank: int | None,
) -> dict[str, Factors]:
    """Return a copy of the factors on the host, in the model's dtype, by the name of the whole weight that they adapt.

    It refuses an adapter that is not finite, or that does not fit the room which the engine keeps for one.
    """
    joined = join_gate_and_up(targets, factors_by_target)
    check_ranks(label, joined, targets, max_lora_rank)
    prepared = {}
    for name, factors in joined.items():
        a = factors.a.to("cpu", dtype, copy=True)
        b = factors.b.to("cpu", dtype, copy=True)
        # Adapters share their products, in which an infinity would reach other requests.
        if not (_is_finite(a) and _is_finite(b)):
            cause = "is not finite"
            if _is_finite(factors.a) and _is_finite(factors.b):
                cause = f"overflows {dtype}; serve it in bfloat16 or float32"
            raise ValueError(f"{label} {cause}")
        prepared[name] = factors._replace(a=a, b=b)
    return prepared


def _is_finite(tensor: torch.Tensor) -> bool:
    return bool(tensor.isfinite().all())

"""The adapters that requests name, in host memory. Each is read once, and again when its files change."""

import copy
import os
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch

from ...chat import read_chat_template
from ...lora.config import CONFIG_NAME
from ...lora.reader import WEIGHTS_NAME, find_folder, read_adapter
from ...lora.targets import LoRATarget, find_targets, join_gate_and_up
from ...models import CausalLM
from ...models.families import Config
from ...models.tokenizer import eos_token_ids, load_tokenizer, tokenizer_files
from ..scheduling.request import Adapter
from .pool import max_rank_of

AdapterName = str | os.PathLike[str] | None  # a folder or a hub id, or None for the base model
AdapterNames = AdapterName | Sequence[AdapterName]


class AdapterCache:
    """Keeps the `capacity` adapters that were used last.

    `tokenizer` is the model's, which may be None. With `read_tokenizers` off, those that adapters carry are not read.
    An adapter whose rank exceeds `max_rank` is refused.
    """

    def __init__(
        self, capacity: int, *, tokenizer: Any = None, read_tokenizers: bool = True, max_rank: int | None = None
    ) -> None:
        self._capacity = capacity
        self._max_rank = max_rank
        self._tokenizer = tokenizer
        self._read_tokenizers = read_tokenizers
        self._hub_folders: dict[str, Path] = {}  # the download of each hub id, which stands for it from then on
        self._lock = threading.Lock()
        self._adapters: OrderedDict[Path, Adapter] = OrderedDict()  # least recently used first

    def resolve(self, names: AdapterNames, num_prompts: int, model: CausalLM) -> list[Adapter | None]:
        """Return the adapter of each prompt, given one name for all of them or one for each."""
        name_of_each: Sequence[Any] = names if isinstance(names, list | tuple) else [names] * num_prompts
        if len(name_of_each) != num_prompts:
            raise ValueError(
                f"{len(name_of_each)} adapters were given for {num_prompts} prompts; give one, or one for each"
            )
        if not all(isinstance(name, str | os.PathLike | None) for name in name_of_each):
            raise ValueError("lora must be an adapter's folder, None, or a list of those")
        folders = {name: self._find_folder(name) for name in dict.fromkeys(name_of_each) if name is not None}
        targets = find_targets(model) if folders else {}
        if any(target.module.lora is not None for target in targets.values()):
            raise ValueError("llm.model has an adapter of its own; call lora.merge on it before serving others")
        with self._lock:
            adapters = {name: self._get(folder, targets, model) for name, folder in folders.items()}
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
            factors = _read_factors(folder, targets, model.dtype)
            _check_ranks(folder, factors, self._max_rank)
            tokenizer = self._read_tokenizer(folder, model.config) if self._read_tokenizers else None
            end_ids = frozenset(eos_token_ids(folder, model.config, tokenizer))
            self._adapters[folder] = Adapter(key, factors, tokenizer=tokenizer, eos_token_ids=end_ids)
            if cached is not None:
                cached.superseded = True
        self._adapters.move_to_end(folder)
        adapter = self._adapters[folder]
        while len(self._adapters) > self._capacity:
            self._adapters.popitem(last=False)
        return adapter

    def _read_tokenizer(self, folder: Path, config: Config) -> Any:
        """Return an adapter's tokenizer, or None. The model's supplies a missing vocabulary or template."""
        tokenizer = load_tokenizer(folder, config)
        if tokenizer is not None:
            tokenizer.chat_template = tokenizer.chat_template or getattr(self._tokenizer, "chat_template", None)
        elif self._tokenizer is not None and (template := read_chat_template(folder)):
            tokenizer = copy.copy(self._tokenizer)
            tokenizer.chat_template = template
        return tokenizer


def _version_key(folder: Path) -> bytes:
    """Return a name for the adapter in a folder that changes whenever one of its files does."""
    names: list[str | Path] = [CONFIG_NAME, WEIGHTS_NAME, *tokenizer_files(folder)]
    files = [folder / name for name in names]
    stats = [file.stat() for file in (*files, *folder.glob("generation_config.json"))]
    versions = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return sha256(repr((folder, versions)).encode()).digest()


def _read_factors(folder: Path, targets: Mapping[str, LoRATarget], dtype: torch.dtype) -> dict[str, Any]:
    """Return an adapter's factors in the model's dtype, by the name of the weight that they adapt."""
    _, stored_factors = read_adapter(folder, targets)
    converted = {}
    for name, factors in join_gate_and_up(targets, stored_factors).items():
        a = factors.a.to(dtype)
        b = factors.b.to(dtype)
        # Adapters share their products, in which an infinity would reach other requests.
        if not (a.isfinite().all() and b.isfinite().all()):
            raise ValueError(f"the adapter in {folder} overflows {dtype}; serve it in bfloat16 or float32")
        converted[name] = factors._replace(a=a, b=b)
    return converted


def _check_ranks(folder: Path, factors_by_weight: Mapping[str, Any], max_lora_rank: int | None) -> None:
    """Refuse an adapter that does not fit the room which the engine keeps for one."""
    if max_lora_rank is None:
        return
    for name, factors in factors_by_weight.items():
        rank = factors.a.shape[-2]
        if rank > max_rank_of(name, max_lora_rank):
            raise ValueError(
                f"the adapter in {folder} has rank {rank} at {name}, beyond max_lora_rank={max_lora_rank}; raise that"
            )

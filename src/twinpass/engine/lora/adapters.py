"""The adapters that requests name: read once, and read again when their files change."""

import os
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch

from ...lora.config import CONFIG
from ...lora.reader import WEIGHTS, find_folder, read
from ...lora.targets import LoRATarget, find_targets, whole_weights
from ...models import CausalLM
from ..scheduling.request import Adapter

Name = str | os.PathLike[str] | None
Names = Name | Sequence[Name]


class Library:
    """Keeps the `size` adapters used last in host memory."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._known: OrderedDict[Path, Adapter] = OrderedDict()

    def each(self, names: Names, count: int, model: CausalLM) -> list[Adapter | None]:
        given: Sequence[Any] = names if isinstance(names, list | tuple) else [names] * count
        if len(given) != count:
            raise ValueError(f"{len(given)} adapters were given for {count} prompts; give one, or one for each")
        if not all(isinstance(name, str | os.PathLike | None) for name in given):
            raise ValueError("lora must be an adapter's folder, None, or a list of those")
        folders = {name: find_folder(name) for name in dict.fromkeys(given) if name is not None}
        sites = find_targets(model) if folders else {}
        if any(site.module.lora is not None for site in sites.values()):
            raise ValueError("llm.model has an adapter of its own; call lora.merge on it before serving others")
        with self._lock:
            found = {name: self._get(folder, sites, model.dtype) for name, folder in folders.items()}
        return [found.get(name) for name in given]

    def _get(self, folder: Path, sites: Mapping[str, LoRATarget], dtype: torch.dtype) -> Adapter:
        stats = [(folder / name).stat() for name in (CONFIG, WEIGHTS)]
        versions = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        key = sha256(repr((folder, versions)).encode()).digest()
        earlier = self._known.get(folder)
        if earlier is None or earlier.key != key:
            factors = whole_weights(sites, read(folder, sites)[1])
            factors = {name: own._replace(a=own.a.to(dtype), b=own.b.to(dtype)) for name, own in factors.items()}
            # Adapters share their products, in which an infinity would reach other requests.
            if not all(own.a.isfinite().all() and own.b.isfinite().all() for own in factors.values()):
                raise ValueError(f"the adapter in {folder} overflows {dtype}; serve it in bfloat16 or float32")
            self._known[folder] = Adapter(key, factors)
            if earlier is not None:
                earlier.superseded = True
        self._known.move_to_end(folder)
        adapter = self._known[folder]
        while len(self._known) > self._size:
            self._known.popitem(last=False)
        return adapter

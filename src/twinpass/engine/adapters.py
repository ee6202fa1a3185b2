"""The adapters that requests name: read once, and read again when their files change."""

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from ..lora.config import CONFIG
from ..lora.reader import WEIGHTS, find_folder, read
from ..lora.sites import find_sites, whole_weights
from ..models import CausalLM
from .request import Adapter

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
        with self._lock:
            found = {name: self._get(find_folder(name), model) for name in dict.fromkeys(given) if name is not None}
        return [found.get(name) for name in given]

    def _get(self, folder: Path, model: CausalLM) -> Adapter:
        sites, stats = find_sites(model), [(folder / name).stat() for name in (CONFIG, WEIGHTS)]
        if any(site.module.lora is not None for site in sites.values()):
            raise ValueError("llm.model has an adapter of its own; call lora.merge on it before serving others")
        versions = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        key = sha256(repr((folder, versions)).encode()).digest()
        earlier = self._known.get(folder)
        if earlier is None or earlier.key != key:
            factors = whole_weights(sites, read(folder, sites)[1])
            factors = {
                name: own._replace(a=own.a.to(model.dtype), b=own.b.to(model.dtype)) for name, own in factors.items()
            }
            # Adapters share their products, in which an infinity would reach other requests.
            if not all(own.a.isfinite().all() and own.b.isfinite().all() for own in factors.values()):
                raise ValueError(f"the adapter in {folder} overflows {model.dtype}; serve it in bfloat16 or float32")
            self._known[folder] = Adapter(key, factors)
            if earlier is not None:
                earlier.superseded = True
        adapter = self._known[folder] = self._known.pop(folder)
        while len(self._known) > self._size:
            self._known.popitem(last=False)
        return adapter

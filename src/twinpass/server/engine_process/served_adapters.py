"""The adapters that clients may name: those of `--lora`, and those that a trainer has sent since."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

from safetensors import safe_open

from ...engine.llm import LLM
from ...engine.scheduling.request import Adapter
from ...lora.config import CONFIG_NAME
from ...lora.reader import WEIGHTS_NAME
from ...models.checkpoint.files import explaining_damage
from ..messages import ADAPTER_CONFIG_KEY, LoadAdapter


class ServedAdapters:
    """Finds an adapter by its served name. Any thread may look, and only the one that steps the engine changes it.

    An adapter of `--lora` follows its folder. One that was sent is kept in host memory, so its files may go.
    """

    def __init__(self, llm: LLM, folders: Mapping[str, str]) -> None:
        self._llm = llm
        self._sources: dict[str, str | Adapter] = dict(folders)  # a folder, or an adapter that was sent
        self._versions: WeakKeyDictionary[Adapter, int] = WeakKeyDictionary()

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def find(self, name: str) -> Adapter | None:
        """Return the adapter of this name, or None if there is none. This may read its folder."""
        source = self._sources.get(name)
        return self._read_folder(source) if isinstance(source, str) else source

    def has_replaced(self, name: str, adapter: Adapter | None) -> bool:
        """Return whether another adapter has been sent under the name by which this one was found."""
        source = self._sources.get(name)
        return isinstance(source, Adapter) and source is not adapter

    def version_of(self, adapter: Adapter | None) -> int:
        """Return the number of the update that brought an adapter, or 0 if none did."""
        return 0 if adapter is None else self._versions.get(adapter, 0)

    def read(self, control: LoadAdapter) -> Adapter:
        """Return the checked adapter of a control, which is not served yet. A bad one raises `ValueError`."""
        if not control.is_upload:
            return replace(self._read_folder(control.folder), superseded=False)  # a copy, as names may share a folder
        try:
            _write_config_from_metadata(Path(control.folder))
            adapter = self._read_folder(control.folder)
        except ValueError as error:  # its message names the server's temporary folder
            message = str(error).replace(f"{control.folder}/{WEIGHTS_NAME}", "the body")
            raise ValueError(message.replace(f"{control.folder}/", "").replace(control.folder, "the body")) from None
        # An upload brings no chat template and no end tokens, so it keeps those that the name has.
        earlier = self.find(control.name) or adapter
        return replace(adapter, tokenizer=earlier.tokenizer, eos_token_ids=earlier.eos_token_ids)

    def add(self, name: str, adapter: Adapter, version: int) -> None:
        """Serve an adapter from `read`, in place of any that has the name."""
        self._supersede(name)
        self._versions[adapter] = version
        self._sources[name] = adapter

    def remove(self, name: str) -> None:
        """Stop serving the adapter of this name."""
        self._supersede(name)
        del self._sources[name]

    def _supersede(self, name: str) -> None:
        """Let the engine write over the name's adapter on the device, once no request uses it."""
        source = self._sources.get(name)
        if isinstance(source, Adapter):
            source.superseded = True

    def _read_folder(self, folder: str) -> Adapter:
        (adapter,) = self._llm.adapters.resolve(folder, 1, self._llm.engine.whole_model)
        assert adapter is not None
        return adapter


def _write_config_from_metadata(folder: Path) -> None:
    """Make the folder of an uploaded file into an adapter's folder."""
    file = folder / WEIGHTS_NAME
    with explaining_damage(file), safe_open(file, "pt") as stored:
        metadata = stored.metadata() or {}
    if ADAPTER_CONFIG_KEY not in metadata:
        raise ValueError(
            f"the body's metadata must have the text of {CONFIG_NAME} under the key {ADAPTER_CONFIG_KEY!r}; send it "
            "with twinpass.server.client.push_adapter, or name its folder to /v1/load_lora_adapter"
        )
    (folder / CONFIG_NAME).write_text(metadata[ADAPTER_CONFIG_KEY], "utf-8")

"""Which base model, tokenizer and data a checkpoint belongs to. Each is known by its content, so it may be moved."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ..models.checkpoint.files import PLAIN_NAMES, list_tensors
from ..models.checkpoint.source import Source
from .data.packing import PackedRow
from .data.report import counted

HASHING_THREADS = 8
# Two tokenizers with one vocabulary may still normalise or split a text differently.
_PROBE_TEXT = "It's 12345.60 \u20ac,  na\u00efve Cafe\u0301 \ufb01\n\n\tdef f(x): \u4f60\u597d"


@dataclass(frozen=True)
class BaseModel:
    """The model whose weights a run began with."""

    name: str  # a hub id or an absolute path, as a hint for finding it again
    revision: str | None  # the commit, if it came from the hub
    weights: str  # a checksum

    @classmethod
    def identify(cls, source: Source) -> "BaseModel":
        """Read a model's weights once, to take their checksum."""
        if source.is_pth:
            return cls(str(source.config_file), None, file_checksum(source.config_file))
        return cls(source.name, source.commit, _weights_checksum(source.fetch_weights()))

    def __str__(self) -> str:
        return self.name if self.revision is None else f"{self.name} at --revision {self.revision}"


@dataclass(frozen=True)
class Provenance:
    """All that a checkpoint was trained from."""

    base_model: BaseModel | None  # None if the run began with random weights
    tokenizer: str  # a digest, as are the rest
    chat_template: str
    data: str
    evaluation_data: str
    reference_adapter: str = ""  # of the saved adapter that the loss compares the model with, if there is one
    num_held_out: int | None = None  # the data's records that are not trained on. Earlier releases did not store it.

    @classmethod
    def identify(
        cls,
        source: Source | None,
        tokenizer: Any,
        *,
        data_fingerprint: str,
        num_held_out: int,
        ranking_digest: str,
        reference_adapter: Path | None = None,
    ) -> "Provenance":
        """Describe a run's inputs. `source` is None for a model with random weights.

        `ranking_digest` is of the held-out data if the run ranks its checkpoints by it, and otherwise of no data.
        `reference_adapter` is the folder of the adapter that the run began with, if the loss keeps it as a reference.
        """
        behaviour = [vocabulary_digest(tokenizer), tokenizer.eos_token_id, tokenizer.encode(_PROBE_TEXT)]
        return cls(
            base_model=None if source is None else BaseModel.identify(source),
            tokenizer=_digest(json.dumps(behaviour)),
            chat_template=_digest(json.dumps(tokenizer.chat_template, sort_keys=True)),
            data=data_fingerprint,
            evaluation_data=ranking_digest,
            reference_adapter="" if reference_adapter is None else _adapter_checksum(reference_adapter),
            num_held_out=num_held_out,
        )

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Provenance":
        """Undo `dataclasses.asdict`."""
        base_model = content["base_model"] and BaseModel(**content["base_model"])
        others = {name: value for name, value in content.items() if name != "base_model"}
        return cls(base_model, **others)

    def check_base_model(self, given: BaseModel | None, checkpoint: Path) -> None:
        """Raise `ValueError` unless `given` has the weights from which the checkpoint was trained."""
        if (self.base_model and self.base_model.weights) != (given and given.weights):
            raise ValueError(
                f"{checkpoint} belongs to another base model: it was trained from {self.base_model or 'a config'} as "
                f"that was then, and {given or 'a config'} has other weights; name the right one with --model"
            )

    def check_same(self, given: "Provenance", checkpoint: Path) -> None:
        """Raise `ValueError` for the first input of a resumed run that is not the one that the checkpoint had."""
        self.check_base_model(given.base_model, checkpoint)
        for name in ("tokenizer", "chat_template", "data", "evaluation_data", "reference_adapter"):
            if getattr(self, name) != getattr(given, name):
                raise ValueError(
                    f"the {name.replace('_', ' ')} has changed since {checkpoint} was saved; give the one that the run "
                    "began with, or start another run from its result, which `twinpass export` makes of any checkpoint"
                )
        # With the same data, `held_out` and seed, only evaluation data that has come or gone can change this number.
        if self.num_held_out and not given.num_held_out:
            raise ValueError(
                f"{checkpoint} held out {counted(self.num_held_out, 'record')} that the run would now train on, since "
                "evaluation data takes their place; resume it as it began, without eval_data or eval_split"
            )
        if self.num_held_out == 0 and given.num_held_out:
            raise ValueError(
                f"the run would hold out {counted(given.num_held_out, 'record')}, and {checkpoint} was trained with "
                "none held out; resume it as it began, with its eval_data or eval_split"
            )


def vocabulary_digest(tokenizer: Any) -> str:
    """Return the digest of a tokenizer's tokens and their ids that `run.json` holds."""
    return _digest(repr(sorted(tokenizer.get_vocab().items())))


def examples_digest(examples: Iterable[Any]) -> str:
    """Return a digest of values that JSON can hold, in their order."""
    return _digest("".join(_digest(json.dumps(example)) for example in examples))


def rows_digest(rows: Iterable[PackedRow]) -> str:
    """Return a digest of the tokens and the labels of packed rows."""
    return examples_digest([row.token_ids.tolist(), row.labels.tolist()] for row in rows)


def file_checksum(file: Path) -> str:
    """Return a file's XXH3, a hash that keeps up with a disk. It detects accidents, and is no signature."""
    from xxhash import xxh3_128

    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxh3_128).hexdigest()


def _adapter_checksum(folder: Path) -> str:
    """Return a checksum of an adapter's config and weights."""
    return _digest("".join(map(file_checksum, sorted(folder.glob("adapter_*")))))


def _weights_checksum(folder: Path) -> str:
    """Return a checksum of the tensors in a model's folder, which is the same however they are divided into shards."""
    shards: dict[Path, dict[str, str]] = {}  # for each file, the key under which it stores each tensor
    for tensor in list_tensors(folder):
        shards.setdefault(tensor.file, {})[PLAIN_NAMES.in_model(tensor.key)] = tensor.key
    checksums: dict[str, str] = {}
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        for shard_checksums in pool.map(_tensor_checksums, shards.keys(), shards.values()):
            checksums |= shard_checksums
    return _digest(json.dumps(checksums, sort_keys=True))


def _tensor_checksums(file: Path, keys: dict[str, str]) -> dict[str, str]:
    """Return the checksum of each tensor in one file, by the names that `keys` maps to the file's."""
    from xxhash import xxh3_128_hexdigest

    checksums = {}
    with safe_open(file, "pt") as shard:
        for name, key in keys.items():
            stored_bytes = shard.get_tensor(key).flatten().view(torch.uint8)
            checksums[name] = xxh3_128_hexdigest(stored_bytes.numpy().data)
    return checksums


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]

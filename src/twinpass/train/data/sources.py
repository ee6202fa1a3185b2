"""From what the user gives as data to its records: files, patterns, folders, hub ids, datasets and lists."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..settings import Data
from .files import COMPRESSION_SUFFIXES, LINE_SUFFIXES, SUFFIXES, File, RawRecord, format_suffix, read_file
from .report import DataReport, listed

# The words in a path by which `datasets` assigns a file to a split.
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_SHARD_NAME = re.compile(r"data/(\w+)-\d{5}-of-\d{5}.*")
_METADATA_FILES = {"README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_SAVED_DATASET_FILES = ("state.json", "dataset_info.json")
# The options of a dataset's card that change how its files are parsed, with their defaults.
_PARSING_OPTIONS = {"field": None, "sample_by": "line", "sep": ",", "delimiter": None, "column_names": None}


class Source(NamedTuple):
    """Records that can be read any number of times."""

    read: Callable[[], Iterator[RawRecord]]
    is_streamed: bool = False  # it may be too large to read whole


@dataclass(frozen=True)
class SourceOptions:
    """What to take from a folder or a hub dataset, and how to read its tables."""

    subset: str | None = None
    splits: Sequence[str] = ("train",)  # the first of these that a dataset has is read
    delimiter: str | None = None
    excluded: Sequence[Path] = ()  # resolved files and folders that a folder or a pattern does not stand for


def list_sources(data: Data) -> list[Any]:
    """Return `data` as a list of sources. A list of records is one source."""
    if not isinstance(data, list | tuple) or not data:
        return [data]
    is_record = isinstance(data[0], Mapping) and not _is_dataset(data[0])
    return [data] if is_record else list(data)


def open_sources(data: Data, options: SourceOptions, report: DataReport) -> list[Source]:
    """Find all that `data` stands for. A missing file is refused at once, and the records are read lazily."""
    return [_open_source(source, options, report) for source in list_sources(data)]


def _open_source(source: Any, options: SourceOptions, report: DataReport) -> Source:
    if isinstance(source, str | os.PathLike):
        return _open_name(os.fspath(source), options, report)
    if _is_dataset(source):
        return _open_dataset(source, "the dataset", options, report)
    if isinstance(source, list | tuple):
        return Source(partial(_number_records, source, "the list", from_arrow=False))
    raise ValueError(
        f"data must be a path, a hub id, a Dataset, a list of records or a list of these, not {type(source).__name__}"
    )


def _is_dataset(source: Any) -> bool:
    """Return whether an object is one of `datasets`' own, without importing that, which takes seconds."""
    return any(base.__module__.startswith("datasets.") for base in type(source).__mro__)


def _open_name(name: str, options: SourceOptions, report: DataReport) -> Source:
    """Open a file, a folder, a pattern or a hub id. What exists under the very name comes first."""
    path = Path(name).expanduser()
    if not name:
        raise ValueError("the name of the data is empty")
    if path.is_dir():
        return _open_folder(path, options, report)
    if path.exists():
        if format_suffix(path) not in SUFFIXES:
            raise ValueError(
                f"{name} must end in {', '.join(SUFFIXES)}, and then may in {', '.join(COMPRESSION_SUFFIXES)}; "
                "save a spreadsheet as CSV in UTF-8"
            )
        if options.subset is not None or "train" not in options.splits:
            report.note(f"{path} is read whole: a file has no subsets or splits.")
        return _open_files([path], options, report)
    if any(character in name for character in "*?["):
        matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
        files = {file: None for match in matches for file in (_walk(match) if match.is_dir() else [match])}
        if not files:
            raise FileNotFoundError(f"the data {name} does not exist, and matches no file")
        return _open_files(_keep_data_files(list(files), name, options, report), options, report)
    if format_suffix(path) in SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise FileNotFoundError(f"the data {name} does not exist")
    return _open_with_card(name, options, report)


def _open_files(files: Sequence[File], options: SourceOptions, report: DataReport, is_streamed: bool = False) -> Source:
    def read() -> Iterator[RawRecord]:
        for file in files:
            is_empty = True
            for record in read_file(file, options.delimiter):
                is_empty = False
                yield record
            if is_empty:
                report.count("Skipped, a file without records", str(file))

    return Source(read, is_streamed)


def _walk(folder: Path) -> list[Path]:
    """Return the files under a folder in order, without the hidden ones."""
    return [
        folder / name for name in sorted(glob.glob("**", root_dir=folder, recursive=True)) if (folder / name).is_file()
    ]


def _keep_data_files(files: list[Path], name: str, options: SourceOptions, report: DataReport) -> list[Path]:
    """Return those files of a folder or a pattern that hold records, and report the rest."""
    kept = []
    left_out: dict[str, list[str]] = {}
    for file in files:
        if any(file.resolve().is_relative_to(excluded) for excluded in options.excluded):
            left_out.setdefault("the run's output or its evaluation data", []).append(str(file))
        elif format_suffix(file) not in SUFFIXES or file.name in _METADATA_FILES:
            left_out.setdefault("no data files", []).append(str(file))
        else:
            kept.append(file)
    if not kept:
        raise ValueError(
            f"{name} has no data file to read ({', '.join(SUFFIXES)}); it has {listed(list(map(str, files)))}"
        )
    for reason, names in left_out.items():
        report.note(f"Left out, being {reason}: {listed(names)}")
    return kept


def _open_folder(folder: Path, options: SourceOptions, report: DataReport) -> Source:
    """Open a folder that `datasets` has saved, or one with a card, or else all the files in it of one split."""
    if (folder / "dataset_dict.json").is_file() or all((folder / name).is_file() for name in _SAVED_DATASET_FILES):
        from datasets import load_from_disk

        return _open_dataset(load_from_disk(str(folder)), str(folder), options, report)
    card = folder / "README.md"
    if options.subset is not None or (card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE)):
        return _open_with_card(str(folder), options, report)

    files_by_split: dict[str, list[Path]] = {}
    for file in _keep_data_files(_walk(folder), str(folder), options, report):
        files_by_split.setdefault(_split_of(file.relative_to(folder)), []).append(file)
    split = _choose_split(files_by_split, str(folder), options)
    for other, files in files_by_split.items():
        if other != split:
            report.note(f"Left out, being named as the split {other!r}: {listed(list(map(str, files)))}")
    return _open_files(files_by_split[split], options, report)


def _split_of(file: Path) -> str:
    """Return the split that a file's path within its folder names. A file that names none is for training."""
    if shard := _SHARD_NAME.fullmatch(file.as_posix()):
        return shard[1]
    words = set(re.split(r"[-._ /0-9]", file.as_posix()))
    return next((split for split, split_words in _SPLIT_WORDS.items() if words & split_words), "train")


def _choose_split(available: Iterable[str], name: str, options: SourceOptions) -> str:
    names = [str(split) for split in available]
    for split in options.splits:
        if split in names:
            return split
    raise ValueError(f"{name} has no split {options.splits[0]!r}; name one of {', '.join(names)}")


def _open_with_card(name: str, options: SourceOptions, report: DataReport) -> Source:
    """Open a dataset on the hub, or a folder that is laid out as one. `datasets` finds the subset's files."""
    from datasets import load_dataset, load_dataset_builder

    try:
        builder = load_dataset_builder(name, options.subset)
    except Exception as error:  # the hub's clients share no narrower class
        reason = " ".join(str(error).split())
        raise FileNotFoundError(f"{name} is not a file, and cannot be read as a dataset: {reason}") from error
    if not builder.config.data_files:  # the hub is out of reach, and `datasets` has found a copy in its cache
        return _open_dataset(load_dataset(name, options.subset), name, options, report)
    split = _choose_split(builder.config.data_files, name, options)
    addresses = builder.config.data_files[split]
    is_local = Path(name).is_dir()
    files: list[File] = [Path(address) if is_local else str(address) for address in addresses]
    if is_local:
        chosen = {Path(file).resolve() for file in files}
        others = [str(file) for file in _walk(Path(name)) if file.resolve() not in chosen]
    else:
        others = [f"the split {str(other)!r}" for other in builder.config.data_files if other != split]
    if others:
        report.note(f"Left out, being outside the split {split!r} of {name}: {listed(others)}")

    is_plain = all(getattr(builder.config, option, default) == default for option, default in _PARSING_OPTIONS.items())
    if is_plain and all(format_suffix(file) in LINE_SUFFIXES for file in files):
        return _open_files(files, options, report, is_streamed=not is_local)
    records = builder.as_streaming_dataset(split)
    return Source(partial(_number_records, records, name, from_arrow=True), is_streamed=not is_local)


def _open_dataset(dataset: Any, name: str, options: SourceOptions, report: DataReport) -> Source:
    """Open a `Dataset`, an `IterableDataset`, or a dict of either by split."""
    from datasets import IterableDataset

    if isinstance(dataset, Mapping):
        split = _choose_split(dataset, name, options)
        if others := [repr(str(other)) for other in dataset if other != split]:
            report.note(f"Left out, being other splits of {name}: {listed(others)}")
        dataset = dataset[split]
    records = dataset.with_format(None)  # Python's values, even if the caller has asked it for tensors
    if not isinstance(dataset, IterableDataset) and dataset.format["type"] == "custom":
        records = dataset  # its transform makes the records
    return Source(partial(_number_records, records, name, from_arrow=True), isinstance(dataset, IterableDataset))


def _number_records(records: Iterable[Any], origin: str, from_arrow: bool) -> Iterator[RawRecord]:
    for number, fields in enumerate(records, 1):
        yield RawRecord(origin, f"record {number}", fields, from_arrow)

"""Reading the records of one file, each with its line or row.

Parquet and Arrow go through `datasets`. Its readers of JSON and CSV are not used, because they give no line numbers and
infer a type for each column: "007" would become 7, "NA" nothing, and a date a timestamp.
"""

import bz2
import csv
import glob
import gzip
import io
import json
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

from .report import listed

TEXT_SUFFIXES = (".txt", ".text", ".md")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DELIMITERS = {".csv": ",", ".tsv": "\t"}
LINE_SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, *DELIMITERS)
SUFFIXES = (*LINE_SUFFIXES, ".parquet", ".arrow")
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")

_BYTE_ORDER_MARK = "\ufeff"
_JSON_BLANKS = re.compile(r"[ \t\r\n]*")
_MAX_QUOTED_CHARACTERS = 30  # of a file's text, in an error

File = Path | str  # a string is the address of a file on the hub


class RawRecord(NamedTuple):
    """One record as its source has it, unchecked."""

    origin: str  # the file or the dataset
    place: str  # in it, as in "line 3"
    fields: Any  # a dict, unless the data is wrong; an empty one for a blank line
    from_arrow: bool = False  # Arrow gives each object the keys of all the others, with null values

    @property
    def location(self) -> str:
        """Where the record is, for messages."""
        return f"{self.origin}, {self.place}"


def format_suffix(file: File) -> str:
    """Return the suffix that tells a file's format, which is ".jsonl" for "a.JSONL.gz"."""
    name = PurePath(str(file).lower())
    return PurePath(name.stem).suffix if name.suffix in COMPRESSION_SUFFIXES else name.suffix


def read_file(file: File, delimiter: str | None = None) -> Iterator[RawRecord]:
    """Yield the records of a file whose `format_suffix` is one of `SUFFIXES`."""
    suffix = format_suffix(file)
    if suffix in TEXT_SUFFIXES:
        for number, line in enumerate(_read_lines(file), 1):
            yield RawRecord(str(file), f"line {number}", {"text": line.removeprefix(_BYTE_ORDER_MARK).rstrip("\r\n")})
    elif suffix in JSON_SUFFIXES:
        yield from _read_json(file)
    elif suffix in DELIMITERS:
        yield from _read_csv(file, delimiter or DELIMITERS[suffix])
    else:
        yield from _read_arrow_or_parquet(Path(file))


def parse_json(text: str) -> Any:
    """Parse JSON, and refuse an object that has a key twice, since one of its values would be lost."""
    return _DECODER.decode(text)


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} comes twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_object_with_unique_keys)


@contextmanager
def _open_bytes(file: File) -> Iterator[IO[bytes]]:
    """Open a file, and decompress it if its name says so."""
    import fsspec
    import pyarrow

    compression = PurePath(file).suffix.lower()
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(file.open("rb") if isinstance(file, Path) else fsspec.open(file, "rb"))
            if compression in (".gz", ".bz2", ".xz"):
                module: Any = {".gz": gzip, ".bz2": bz2, ".xz": lzma}[compression]
                stream = module.open(stream)
            elif compression in (".zst", ".lz4"):
                stream = pyarrow.CompressedInputStream(stream, "zstd" if compression == ".zst" else "lz4")
            elif compression == ".zip":
                archive = zipfile.ZipFile(stream)
                members = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
                if len(members) != 1:
                    raise ValueError(f"{file} holds {len(members)} files, not one; unpack it and give the folder")
                stream = archive.open(members[0])
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise ValueError(f"{file} cannot be read to its end: {error}") from None


def _read_lines(file: File) -> Iterator[str]:
    """Yield the lines of a UTF-8 file with their line ends."""
    with _open_bytes(file) as stream:
        # A bad byte becomes a lone surrogate, so that the error can name its line.
        lines = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape", newline="")
        for number, line in enumerate(lines, 1):
            is_utf_16 = number == 1 and "\0" in line[:2]  # whose ASCII letters would pass for UTF-8
            if is_utf_16 or has_surrogate(line):
                raise ValueError(f"{file}, line {number}: this is not UTF-8; save the file as UTF-8")
            if number == 1 and line.startswith("version https://git-lfs.github.com/spec/"):
                raise ValueError(f"{file} is a Git LFS pointer, not the data; run git lfs pull")
            yield line


def has_surrogate(text: str) -> bool:
    """Return whether a string holds half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def _read_json(file: File) -> Iterator[RawRecord]:
    """Yield the records of JSON Lines, or of one array. Both go by the name .json."""
    lines = _read_lines(file)
    is_first_value = True
    for number, line in enumerate(lines, 1):
        line = line.removeprefix(_BYTE_ORDER_MARK)  # files that were joined have one each
        if not line.strip():
            yield RawRecord(str(file), f"line {number}", {})
            continue
        if is_first_value and line.lstrip().startswith("["):
            yield from _read_json_array(file, "".join(chain([line], lines)), first_line=number)
            return
        is_first_value = False
        try:
            fields = parse_json(line)
        except (ValueError, RecursionError) as error:
            raise _not_json(file, number, error) from None
        yield RawRecord(str(file), f"line {number}", fields)


def _read_json_array(file: File, text: str, first_line: int) -> Iterator[RawRecord]:
    """Yield the items of an array one by one, so that each has its line."""

    def skip_blanks(position: int) -> int:
        return _JSON_BLANKS.match(text, position).end()  # type: ignore[union-attr]

    line = first_line
    counted_to = 0  # the position up to which `line` has counted the line ends
    number = 0
    position = skip_blanks(text.index("[") + 1)
    try:
        while not text.startswith("]", position):
            if number and not text.startswith(",", position):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
            position = skip_blanks(position + 1) if number else position
            line += text.count("\n", counted_to, position)
            counted_to = position
            number += 1
            fields, end = _DECODER.raw_decode(text, position)
            yield RawRecord(str(file), f"line {line}, record {number}", fields)
            position = skip_blanks(end)
        position = skip_blanks(position + 1)
        if position < len(text):
            raise json.JSONDecodeError("Extra data after the array", text, position)
    except json.JSONDecodeError as error:
        raise _not_json(file, first_line + error.lineno - 1, error) from None
    except (ValueError, RecursionError) as error:
        raise _not_json(file, line, error) from None


def _not_json(file: File, line: int, error: Exception) -> ValueError:
    reason = _describe_syntax_error(error) if isinstance(error, json.JSONDecodeError) else error
    return ValueError(f"{file}, line {line}: not JSON ({reason}); put one object on each line, or all in one array")


def _describe_syntax_error(error: json.JSONDecodeError) -> str:
    """Return the parser's complaint with the text at which it stopped, since a line may be very long."""
    found = error.doc[error.pos : error.pos + _MAX_QUOTED_CHARACTERS].partition("\n")[0].rstrip()
    if found.startswith(("]", "}")) and error.doc[: error.pos].rstrip().endswith(","):
        return f"a comma before {found[0]!r}"
    complaint = error.msg.removesuffix(" at")
    return f"{complaint}, at {found!r}" if found else complaint


def _read_csv(file: File, delimiter: str) -> Iterator[RawRecord]:
    """Yield each row after the header, with every cell as a string."""
    csv.field_size_limit(2**31 - 1)  # the default would refuse a cell of 128 KiB
    lines = _read_lines(file)
    first_line = next(lines, None)
    if first_line is None:
        return
    # In a table typed as "Question, Answer" the blank belongs to the separator. Elsewhere it belongs to the cell.
    has_blanks = 0 < first_line.count(delimiter) == first_line.count(delimiter + " ")
    rows = csv.reader(chain([first_line], lines), delimiter=delimiter, skipinitialspace=has_blanks, strict=True)
    header: list[str] = []
    line = 1  # on which the next row begins
    try:
        for cells in rows:
            place = f"line {line}"
            location = f"{file}, {place}"
            line = rows.line_num + 1
            if not any(cell.strip() for cell in cells):
                yield RawRecord(str(file), place, {})
            elif not header:
                header = _column_names(cells, location, delimiter)
            elif len(header) > 1 and [cell.removeprefix(_BYTE_ORDER_MARK).strip() for cell in cells] == header:
                raise ValueError(f"{location}: the header comes again; remove it, or give the parts as separate files")
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(
                    f"{location}: {len(cells)} cells, and the header has {len(header)} ({listed(header)}); the first "
                    f"row must name the columns, and a cell that holds {delimiter!r} needs quotes"
                )
            else:
                yield RawRecord(str(file), place, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise ValueError(
            f"{file}, line {line}: a quoted cell is not closed as it should be ({error}); double each quote inside a "
            f"cell, and pass --delimiter if {delimiter!r} does not separate the cells"
        ) from None


def _column_names(cells: list[str], location: str, delimiter: str) -> list[str]:
    """Check a table's header, and return its names. A column without a name is called by its number."""
    for other in ",;\t|":
        if len(cells) == 1 and other != delimiter and other in cells[0]:
            raise ValueError(
                f"{location}: the header {cells[0][:80]!r} has no {delimiter!r}; if {other!r} separates the cells, "
                f"pass --delimiter {other!r}"
            )
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(cells, 1)]
    ((name, count),) = Counter(names).most_common(1)
    if count > 1:
        raise ValueError(f"{location}: {count} columns are called {name!r}; the first row must give each its own name")
    return names


def _read_arrow_or_parquet(file: Path) -> Iterator[RawRecord]:
    from datasets import Dataset, IterableDataset

    suffix = format_suffix(file)
    with ExitStack() as stack:
        plain_file = file
        if file.suffix.lower() in COMPRESSION_SUFFIXES:
            plain_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "data" + suffix)
            with _open_bytes(file) as source, plain_file.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        try:
            if suffix == ".parquet":  # `datasets` takes every path for a glob pattern
                rows = IterableDataset.from_parquet(glob.escape(str(plain_file.absolute())))
            else:
                rows = Dataset(_map_arrow_table(plain_file), fingerprint="unused")  # so that it hashes nothing
            for number, fields in enumerate(rows, 1):
                yield RawRecord(str(file), f"row {number}", fields, from_arrow=True)
        except (ValueError, OSError) as error:
            raise ValueError(f"{file} is not a whole {suffix[1:].title()} file: {error}") from None


def _map_arrow_table(file: Path) -> Any:
    """Map a table into memory. Arrow has a format for files, and one for streams, which `datasets` saves."""
    import pyarrow

    source = pyarrow.memory_map(str(file))
    has_file_format = source.read(6) == b"ARROW1"
    source.seek(0)
    return (pyarrow.ipc.open_file if has_file_format else pyarrow.ipc.open_stream)(source).read_all()

"""Finding a checkpoint's `quantization_config`, choosing its reader, and judging `quantization=` against it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ..checkpoint.files import list_tensors
from ..checkpoint.names import AWQ_CONFIG, GPTQ_CONFIG, QUANTIZATION_CONFIG, TEXT_CONFIG
from ..checkpoint.small_files import read_json
from .awq import AWQFormat
from .bitsandbytes import BitsAndBytesFormat
from .compressed_tensors import CompressedTensorsFormat
from .file_format import FileFormat
from .fp8 import FP8Format
from .gptq import GPTQFormat
from .mxfp4 import MXFP4Format
from .rounding import LOAD_SCHEMES

FILE_FORMATS: dict[str, type[FileFormat]] = {
    "fp8": FP8Format,
    "compressed-tensors": CompressedTensorsFormat,
    "awq": AWQFormat,
    "gptq": GPTQFormat,
    "bitsandbytes": BitsAndBytesFormat,
    "mxfp4": MXFP4Format,
}

_OLDER_CONFIG = "compression_config"  # where llm-compressor first put its entries


def with_quantization_config(entries: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return a config's entries with a `quantization_config` that older tools left under another name, or in a file."""
    text_entries = entries.get(TEXT_CONFIG)
    if entries.get(QUANTIZATION_CONFIG) or (isinstance(text_entries, dict) and text_entries.get(QUANTIZATION_CONFIG)):
        return entries
    if isinstance(older := entries.get(_OLDER_CONFIG), dict) and older.get("config_groups"):
        others = {name: value for name, value in entries.items() if name != _OLDER_CONFIG}
        return others | {QUANTIZATION_CONFIG: older | {"quant_method": "compressed-tensors"}}
    for file_name, method in ((GPTQ_CONFIG, "gptq"), (AWQ_CONFIG, "awq")):
        if (folder / file_name).is_file() and not _has_only_float_weights(folder):
            return entries | {QUANTIZATION_CONFIG: _read_quantizers_file(folder / file_name, method)}
    return entries


def file_format_of(entries: object) -> FileFormat | None:
    """Return the reader for a `quantization_config`, or None if it is empty. Raise if twinpass cannot read it."""
    if not entries:
        return None
    if not isinstance(entries, dict):
        raise ValueError(f"{QUANTIZATION_CONFIG} must be a table of entries, not {entries!r}")
    method = entries.get("quant_method")
    if method is None and (entries.get("load_in_4bit") or entries.get("load_in_8bit")):
        method = "bitsandbytes"
    if method is None:
        raise ValueError(f"{QUANTIZATION_CONFIG} has no quant_method, as in MLX's files, which are not supported")
    format_class = FILE_FORMATS.get(method.lower().replace("_", "-")) if isinstance(method, str) else None
    if format_class is None:
        raise ValueError(
            f"{QUANTIZATION_CONFIG} has the quant_method {method!r}, which is not supported; twinpass reads "
            f"{', '.join(FILE_FORMATS)}, and quantises a float model as it loads with quantization="
        )
    try:
        return format_class(entries)
    except ValueError as error:
        raise ValueError(f"{QUANTIZATION_CONFIG} ({method}): {error}") from None


def check_argument(quantization: object, file_format: FileFormat | None) -> None:
    """Refuse a `quantization=` that is no scheme for a float checkpoint, or that a quantised one does not satisfy."""
    if quantization is None:
        return
    if file_format is not None:
        if quantization not in file_format.agreeing_arguments:
            raise ValueError(
                f"the checkpoint is already quantised, as {file_format.agreeing_arguments[0]}, and is not quantised "
                f"again; leave out quantization={quantization!r}, or give the float model"
            )
    elif quantization not in LOAD_SCHEMES:
        is_method = isinstance(quantization, str) and quantization.removesuffix("_marlin") in FILE_FORMATS
        reason = ", which names a kind of checkpoint, and this one holds floats" if is_method else ""
        raise ValueError(f"quantization must be one of {', '.join(LOAD_SCHEMES)}, not {quantization!r}{reason}")


def _read_quantizers_file(file: Path, method: str) -> dict[str, Any]:
    """Return the `quantization_config` in a file beside the config. Errors name that file."""
    entries = {"quant_method": method} | read_json(file)
    try:
        file_format_of(entries)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    return entries


def _has_only_float_weights(folder: Path) -> bool:
    """Return whether a folder's weights are here and are not packed, so that a quantiser's file is only left over."""
    with suppress(FileNotFoundError):
        return not any(tensor.key.endswith(".qweight") for tensor in list_tensors(folder))
    return False

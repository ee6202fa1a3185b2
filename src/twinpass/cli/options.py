"""The arguments and options that several commands share, as annotations for typer, and how they are read."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Model = Annotated[str, Argument(help="A folder, a Hugging Face hub id or an RWKV .pth file.")]
TextOnly = Annotated[bool, Option("--text-only", help="Leave out all but the text model, such as a vision tower.")]
Revision = Annotated[str | None, Option(help="A branch, a tag or a commit of a model on the hub.")]
Tokenizer = Annotated[str | None, Option(help="A folder, a hub id or a World vocabulary, if the model has none.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=JSON", help="Replace an entry of the config. May be repeated.")
]
PromptFile = Annotated[Path | None, Option(help="A UTF-8 file with the prompt. Its end is trimmed.")]
Dtype = Annotated[str, Option(help="auto, bfloat16, float16, float32 or float64.")]
Quantization = Annotated[
    str | None, Option(help="Quantise a float model as it loads: fp8, fp8_weight_only, int4 or nf4.")
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Backend = Annotated[str, Option(help="auto, triton or torch.")]
MaxModelLen = Annotated[int | None, Option(help="The most tokens of prompt and answer together.")]
CpuOffload = Annotated[bool, Option("--enable-cpu-offload", help="Keep the KV cache in host memory.")]
TensorParallelSize = Annotated[int, Option(help="Divide the model over this many GPUs or processes.")]
Columns = Annotated[
    list[str] | None,
    Option(
        metavar="FIELD=NAME",
        help="The data's name for a field, as in user=Question, assistant=Answer or text=Body. May be repeated.",
    ),
]
Delimiter = Annotated[str | None, Option(help="Between the cells of a table, such as ';'.")]


def read_columns(entries: list[str] | None) -> dict[str, str]:
    """Return the FIELD=NAME entries of `--column` as a dict."""
    columns = {}
    for entry in entries or ():
        field, _, name = entry.partition("=")
        if not name:
            raise ValueError(f"--column takes FIELD=NAME, as in user=Question, not {entry!r}")
        columns[field.strip()] = name
    return columns


def read_delimiter(delimiter: str | None) -> str | None:
    """Return the value of `--delimiter`, in which a backslash and a t stand for a tab, since that is hard to type."""
    return "\t" if delimiter == r"\t" else delimiter


def read_overrides(entries: list[str] | None) -> dict[str, Any]:
    """Return the KEY=JSON entries of `--set` as overrides of the model's config."""
    return read_json_entries(entries, flag="--set", example="moba_chunk_size=512")


def read_json_entries(entries: list[str] | None, *, flag: str, example: str) -> dict[str, Any]:
    """Return the KEY=JSON entries of a flag as a dict."""
    values = {}
    for entry in entries or ():
        key, _, value = entry.partition("=")
        try:
            values[key] = json.loads(value)
        except ValueError:
            raise ValueError(f"{flag} takes KEY=JSON, as in {example}, not {entry!r}") from None
    return values


def read_prompt(file: Path) -> str:
    """Return the text of a UTF-8 file, without a byte order mark and without blanks at its end."""
    try:
        return file.read_text("utf-8-sig").rstrip()
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 (byte {error.start}); save it as UTF-8") from None

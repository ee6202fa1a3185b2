"""`twinpass quantize`, which writes a quantised copy of a model and reports what that saves and costs."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, echo

from .options import Backend, Columns, Delimiter, Device, Revision, TextOnly, read_columns, read_delimiter

if TYPE_CHECKING:
    from ..models.load import ModelLoader

logger = logging.getLogger(__name__)

_DEFAULT_MAX_TOKENS = 16384
_MAX_TOKENS_HELP = f"How many of the data's tokens to score, from its start. Default: {_DEFAULT_MAX_TOKENS}."
_SCHEME_HELP = "fp8, fp8_weight_only, int4 or nf4."
_KEEP_FLOAT_HELP = "Leave the weights in floats whose names have this, as in 'layers[.]0[.]'. May be repeated."
_DATA_HELP = "Report the perplexity on this, before and after. Any data that train reads. May be repeated."


def quantize(
    model: Annotated[str, Argument(help="The folder or the Hugging Face hub id of a float model.")],
    out: Annotated[str, Option(help="The folder for the quantised model.")],
    quantization: Annotated[str, Option("--quantization", "--scheme", help=_SCHEME_HELP)] = "fp8",
    keep_float: Annotated[list[str] | None, Option(metavar="REGEX", help=_KEEP_FLOAT_HELP)] = None,
    data: Annotated[list[str] | None, Option(help=_DATA_HELP)] = None,
    max_tokens: Annotated[int | None, Option(min=1, help=_MAX_TOKENS_HELP)] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in a row of the data. Default: 512.")] = None,
    column: Columns = None,
    delimiter: Delimiter = None,
    subset: Annotated[str | None, Option(help="The subset of a dataset on the hub or in a folder.")] = None,
    split: Annotated[str | None, Option(help="The split of such a dataset. Default: train.")] = None,
    dtype: Annotated[str, Option(help="Of the floats: bfloat16, float16 or float32. Auto is the model's.")] = "auto",
    device: Device = "auto",
    backend: Backend = "auto",
    max_shard_size: Annotated[str, Option(help="The largest size of a file of weights.")] = "5GB",
    revision: Revision = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the model in the folder.")] = False,
    text_only: TextOnly = False,
) -> None:
    """Write a quantised copy of a model, and report its size and, with --data, its perplexity."""
    columns = read_columns(column)
    if not data and (columns or any(option is not None for option in (max_tokens, seq_len, delimiter, subset, split))):
        raise ValueError(
            "--max-tokens, --seq-len, --column, --delimiter, --subset and --split describe --data; give it"
        )
    if not out:
        raise ValueError("--out is empty; give a folder")

    from ..layers.quantized import quantized_weights
    from ..models import load_model
    from ..models.checkpoint.files import read_dtype
    from ..models.checkpoint.source import Source
    from ..models.load import ModelLoader
    from ..models.quantization.writing import check_can_be_written, shard_bytes
    from ..parity.perplexity import perplexity, read_rows

    # All that can be refused is refused before the weights are downloaded.
    max_shard_bytes = shard_bytes(max_shard_size)
    loading: dict[str, Any] = {"dtype": dtype, "device": device, "backend": backend}
    if ModelLoader.read(model, **loading, revision=revision).is_checkpoint_quantized:
        raise ValueError(f"{model} is already quantised, and is not quantised again; give the float model")
    loader = ModelLoader.read(
        model, **loading, revision=revision, quantization=quantization, keep_float=keep_float or ()
    )
    destination = Path(out).expanduser()
    _check_destination(destination, loader, overwrite=overwrite)
    check_can_be_written(loader.config, loader.rounded_layouts(loader.skeleton()))
    data_options = {
        "column": columns,
        "delimiter": read_delimiter(delimiter),
        "subset": subset,
        "split": split or "train",
    }
    max_tokens = max_tokens or _DEFAULT_MAX_TOKENS
    rows = read_rows(str(loader.source.folder), data, max_tokens, seq_len=seq_len, **data_options) if data else []

    source_folder = loader.source.fetch_weights()
    loader = replace(loader, source=Source(loader.source.config_file))  # which need not ask the hub again
    logger.info("Quantising %s on %s.", model, loader.device)
    quantized = (replace(loader, dtype=read_dtype(source_folder)) if dtype == "auto" else loader).build()
    quantized.save_pretrained(destination, max_shard_size=max_shard_bytes, text_only=text_only)
    counts = Counter(weight.ndim for weight in quantized_weights(quantized).values())
    del quantized
    stacks = f" and {counts[3]} stacks of experts" if counts[3] else ""
    echo(f"Quantised {counts[2]} matrices{stacks} to {quantization}, and saved the model in {out}.")
    size_before = _stored_bytes(source_folder)
    size_after = _stored_bytes(destination)
    echo(f"Size: {_size(size_before)} before, {_size(size_after)} after ({size_after / size_before:.0%}).")

    if rows:  # The new files are read back, and one model is in memory at a time.
        logger.info("Scoring the data with both models.")
        after = perplexity(load_model(destination, **loading), rows)
        before = perplexity(load_model(loader.source.config_file, **loading), rows)
        num_scored = sum(row.num_targets for row in rows)
        echo(
            f"Perplexity on {num_scored:,} tokens: {before:.3f} before, {after:.3f} after ({after / before - 1:+.2%})."
        )


def _check_destination(destination: Path, loader: "ModelLoader", *, overwrite: bool) -> None:
    """Raise unless the quantised model can go into this folder without taking the place of anything unasked."""
    from ..models.checkpoint.saving import MODEL, check_destination

    check_destination(destination, MODEL)
    source_files = {file.resolve() for file in MODEL.files(loader.source.folder)}
    holds_source = any(file.parent == destination.resolve() for file in source_files)  # as the target of links too
    if holds_source or destination.resolve() == loader.source.folder.resolve():
        raise ValueError(f"{destination} holds the float model, which cannot be got back; give another folder")
    if (destination / "run.json").exists():
        raise ValueError(f"{destination} holds a training run; give another folder")
    if MODEL.is_in(destination) and not overwrite:
        raise ValueError(f"{destination} holds a model; give another folder, or pass --overwrite to replace it")
    if not MODEL.is_in(destination) and (in_the_way := MODEL.files(destination)):
        raise ValueError(f"{in_the_way[0]} would be taken for a part of the model; move it away or give another folder")


def _stored_bytes(folder: Path) -> int:
    """Return the size of the files from which a model's weights are read."""
    from ..models.checkpoint.files import list_tensors

    return sum(file.stat().st_size for file in {tensor.file for tensor in list_tensors(folder)})


def _size(num_bytes: int) -> str:
    unit, power = ("GiB", 30) if num_bytes >= 2**30 else ("MiB", 20) if num_bytes >= 2**20 else ("KiB", 10)
    return f"{num_bytes / 2**power:.1f} {unit}"

"""`twinpass merge`, which makes a model of an adapter and its base."""

from typing import Annotated

from typer import Argument, Option

from .options import Overrides, Revision, TextOnly, read_overrides

_QUANTIZATION_HELP = (
    "Round a float base to a scheme such as nf4 before the adapter is added, or with none, leave it as it is. "
    "Auto does what the adapter's training did."
)


def merge(
    adapter: Annotated[str, Argument(help="The folder or the hub id of a LoRA adapter.")],
    out: Annotated[str, Option(help="The folder for the merged model.")],
    model: Annotated[str | None, Option(help="The base model. Default: the one in the adapter's config.")] = None,
    revision: Revision = None,
    dtype: Annotated[str, Option(help="bfloat16, float16, float32 or float64. Auto is the base's.")] = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the model in the folder.")] = False,
    text_only: TextOnly = False,
    quantization: Annotated[str, Option(help=_QUANTIZATION_HELP)] = "auto",
    overrides: Overrides = None,
) -> None:
    """Add a LoRA adapter into its base model, and save a float model with the adapter's tokenizer."""
    from ..lora import merge_and_save

    merge_and_save(
        adapter,
        out,
        model=model,
        revision=revision,
        dtype=dtype,
        overwrite=overwrite,
        text_only=text_only,
        quantization=quantization,
        config_overrides=read_overrides(overrides),
    )

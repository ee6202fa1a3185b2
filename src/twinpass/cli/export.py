"""`twinpass export`, whose flags are the arguments of `twinpass.train.export`."""

from typing import Annotated

from typer import Argument, Option

from .options import TextOnly


def export(
    checkpoint_or_run: Annotated[str, Argument(help="A checkpoint, or a run's folder for its newest or best one.")],
    out: Annotated[str, Option(help="A new folder for the model or the adapter.")],
    model: Annotated[str | None, Option(help="The base model, if it has moved or the run has format 1.")] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of --model on the hub.")] = None,
    tokenizer: Annotated[str | None, Option(help="For format 1: the --tokenizer that the run was given.")] = None,
    adapter: Annotated[str | None, Option(help="For format 1: the --adapter that the run was given.")] = None,
    text_only: TextOnly = False,
    merge: Annotated[bool, Option("--merge", help="Add the adapter into its base, and write a float model.")] = False,
) -> None:
    """Write a checkpoint of a training run as a model, or as an adapter."""
    from ..train import export as export_checkpoint

    export_checkpoint(
        checkpoint_or_run,
        out,
        model=model,
        revision=revision,
        tokenizer=tokenizer,
        adapter=adapter,
        text_only=text_only,
        merge=merge,
    )

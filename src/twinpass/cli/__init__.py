"""The `twinpass` command."""

import sys

import typer

from .generate import generate

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(generate)


@app.callback()
def _commands() -> None:
    """LLM inference on fused Triton kernels."""


def main() -> None:
    """A user's mistake ends in one line and exit code 2."""
    try:
        app()
    except (ValueError, FloatingPointError, FileNotFoundError, PermissionError, IsADirectoryError) as error:
        print("twinpass:", *str(error).splitlines(), file=sys.stderr)
        sys.exit(2)

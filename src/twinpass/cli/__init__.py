"""The `twinpass` command.

Each subcommand is a function whose signature typer turns into flags. It imports torch only once its arguments have
been checked, so that `--help` and a mistyped flag answer at once.
"""

import sys
from typing import Any

import typer

from .generate import generate
from .parity import align, check, gradcheck
from .serve import serve
from .train import train

_UsageError: Any = typer.BadParameter.__base__  # typer does not export it

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (generate, serve, train, align, gradcheck, check):
    app.command()(_command)


@app.callback(invoke_without_command=True)
def _show_help_without_command(context: typer.Context) -> None:
    """LLM training and inference on fused Triton kernels, and the checks that they are right."""
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> None:
    """Run the command. A user's mistake ends in one line on standard error and exit code 2, with no traceback."""
    try:
        sys.exit(app(standalone_mode=False) or 0)
    except _UsageError as error:
        message = f"{error.format_message().rstrip('.')}; see --help"
    except (ValueError, FloatingPointError, OSError) as error:
        message = str(error)
    print("twinpass:", *message.splitlines(), file=sys.stderr)
    sys.exit(2)

"""The `twinpass` command.

Each subcommand is a function whose signature typer turns into flags. It imports torch only once its arguments have
been checked, so that `--help` and a mistyped flag answer at once.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from .. import __version__
from ..option_names import advise_on_unknown
from .export import export
from .generate import generate
from .merge import merge
from .parity import align, check, gradcheck
from .quantize import quantize
from .rl import rl
from .serve import serve
from .train import train

_UsageError: Any = typer.BadParameter.__base__  # typer does not export it

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (generate, serve, train, rl, export, merge, quantize, align, gradcheck, check):
    app.command()(_command)


class _StderrHandler(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, so that a progress bar can keep the lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        try:
            print(level + self.format(record), file=sys.stderr, flush=True)
        except Exception:  # as in logging's own handlers, a message that cannot be shown stops no work
            self.handleError(record)


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """Show the library's messages, from the level INFO up, while a command runs."""
    logger = logging.getLogger("twinpass")
    handler = _StderrHandler()
    earlier_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(earlier_level)
        logger.removeHandler(handler)


@app.callback(invoke_without_command=True)
def _show_help_without_command(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """LLM training and inference on fused Triton kernels, and the checks that they are right."""
    if version:
        print(f"twinpass {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def _describe_usage_error(error: Any) -> str:
    """Return typer's message. For a run's unknown flag its guess is replaced, since that misleads on TRL's names."""
    is_unknown_flag = hasattr(error, "possibilities")
    if is_unknown_flag and error.ctx is not None and error.ctx.command.name in ("train", "rl"):
        flags = [flag for option in error.ctx.command.params for flag in option.opts]
        advice = advise_on_unknown(error.option_name, [flag.lstrip("-").replace("-", "_") for flag in flags])
        return f"No such option: {error.option_name}; {(advice or 'see --help').replace('_', '-')}"
    return f"{error.format_message().rstrip('.')}; see --help"


def main() -> None:
    """Run the command. A user's mistake ends in one line on standard error and exit code 2, with no traceback."""
    try:
        with _logging_to_stderr():
            sys.exit(app(standalone_mode=False) or 0)
    except _UsageError as error:
        message = _describe_usage_error(error)
    except (ValueError, FloatingPointError, OSError) as error:
        message = str(error)
    print("twinpass:", *message.splitlines(), file=sys.stderr)
    sys.exit(2)

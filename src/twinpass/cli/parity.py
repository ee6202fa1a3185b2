"""`twinpass align`, `gradcheck` and `check`. Each prints a report, and exits with 1 if it has a failure.

The commands import `twinpass.parity` only when they run, so that `--help` does not wait for torch.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from .options import (
    Backend,
    Device,
    Dtype,
    Model,
    Overrides,
    PromptFile,
    Quantization,
    Revision,
    read_overrides,
    read_prompt,
)

if TYPE_CHECKING:
    from ..parity import Report

PlotFile = Annotated[Path | None, Option(help="Save a plot of error against budget, as .png or .svg.")]
JsonFile = Annotated[Path | None, Option("--json", help="Save the whole report as .json.")]
Quiet = Annotated[bool, Option("--quiet", help="Print the verdict only.")]
AllRows = Annotated[bool, Option("--all", help="Print every row, not only failures and the closest rows.")]

_DEFAULT_ROWS = 20  # printed without --all


def align(
    model: Model,
    prompt: Annotated[str | None, Option(help="The text to run. A built-in one by default.")] = None,
    prompt_file: PromptFile = None,
    needle: Annotated[int | None, Option(metavar="TOKENS", help="Run a needle-in-a-haystack prompt.")] = None,
    decode_steps: Annotated[int, Option(min=0, help="Steps that follow the prompt.")] = 8,
    backward: Annotated[bool, Option("--backward", help="Also compare every gradient.")] = False,
    offload: Annotated[
        bool, Option("--enable-cpu-offload", help="Keep the KV cache on the host, and a quarter of it on the device.")
    ] = False,
    dtype: Dtype = "auto",
    device: Device = "auto",
    backend: Backend = "auto",
    overrides: Overrides = None,
    plot: PlotFile = None,
    json: JsonFile = None,
    quiet: Quiet = False,
    all_rows: AllRows = False,
    revision: Revision = None,
    quantization: Quantization = None,
) -> int:
    """Compare the engine with transformers, layer by layer, through prefill and decode."""
    if sum(source is not None for source in (prompt, prompt_file, needle)) > 1:
        raise ValueError("give only one of --prompt, --prompt-file and --needle")
    text = prompt if prompt_file is None else read_prompt(prompt_file)
    if text == "":
        raise ValueError("the prompt is empty; give some text")
    files = _checked_files(json=json, plot=plot)
    from ..parity.checkpoints import align_checkpoint

    report = align_checkpoint(
        model,
        text,
        needle,
        decode_steps,
        backward=backward,
        dtype=dtype,
        device=device,
        backend=backend,
        overrides=read_overrides(overrides),
        offload=offload,
        revision=revision,
        quantization=quantization,
    )
    return _print_and_save(report, files, quiet=quiet, all_rows=all_rows)


def gradcheck(
    model: Annotated[str, Argument(help="A folder or a hub id, or a config file, which gets random weights.")],
    tokens: Annotated[int, Option(min=2, help="The length of the random sequence whose loss is checked.")] = 16,
    samples: Annotated[int | None, Option(min=1, help="Of each large tensor: 24, or 4 in a large model.")] = None,
    only: Annotated[str | None, Option(help="A regular expression for the parameters to check.")] = None,
    dtype: Annotated[str, Option(help="float32, bfloat16, float16 or float64.")] = "float32",
    device: Device = "auto",
    backend: Backend = "auto",
    overrides: Overrides = None,
    plot: PlotFile = None,
    json: JsonFile = None,
    quiet: Quiet = False,
    all_rows: AllRows = False,
    revision: Revision = None,
    quantization: Quantization = None,
) -> int:
    """Compare a model's gradients with finite differences in fp64."""
    files = _checked_files(json=json, plot=plot)
    from ..parity.checkpoints import gradcheck_checkpoint

    report = gradcheck_checkpoint(
        model,
        tokens,
        samples=samples,
        only=only,
        dtype=dtype,
        device=device,
        backend=backend,
        overrides=read_overrides(overrides),
        revision=revision,
        quantization=quantization,
    )
    return _print_and_save(report, files, quiet=quiet, all_rows=all_rows)


def check(
    device: Device = "auto",
    plot: PlotFile = None,
    json: JsonFile = None,
    quiet: Quiet = False,
    only: Annotated[list[str] | None, Option(help="Check this op alone, such as attention. May be repeated.")] = None,
) -> int:
    """Compare every kernel with its twin on this GPU, and print a table for a bug report."""
    files = _checked_files(json=json, plot=plot)
    from .. import parity

    report = parity.check(device, use_tqdm=True, only=only or ())
    return _print_and_save(report, files, quiet=quiet, all_rows=True)


def _checked_files(*, json: Path | None, plot: Path | None) -> list[Path]:
    """Return the files to save the report to. Raise now, before the long work, if one cannot be written."""
    from ..parity.report import PLOT_SUFFIXES, check_destination

    files = []
    if json is not None:
        files.append(check_destination(json, (".json",)))
    if plot is not None:
        files.append(check_destination(plot, PLOT_SUFFIXES))
    return files


def _print_and_save(report: "Report", files: list[Path], *, quiet: bool, all_rows: bool) -> int:
    """Print the report, save it to the files, and return the exit code."""
    if quiet:
        echo(report.verdict)
    else:
        echo(report.table(most=None if all_rows else _DEFAULT_ROWS))
    for file in files:
        report.save(file)
    return 0 if report.passed else 1

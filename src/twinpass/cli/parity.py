"""`twinpass align`, `gradcheck` and `check`. Each exits with 1 on a failure."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from .options import Backend, Device, Dtype, Model, Overrides, PromptFile, read_overrides, read_prompt

if TYPE_CHECKING:
    from ..parity import Report

Plot = Annotated[Path | None, Option(help="Save a plot of error against budget, as .png or .svg.")]
Json = Annotated[Path | None, Option("--json", help="Save the whole report as .json.")]
Quiet = Annotated[bool, Option("--quiet", help="Print the verdict only.")]
Everything = Annotated[bool, Option("--all", help="Print every row, not only failures and the closest rows.")]

_ROWS = 20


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
    dtype: Dtype = "auto", device: Device = "auto", backend: Backend = "auto", overrides: Overrides = None,
    plot: Plot = None, json: Json = None, quiet: Quiet = False, everything: Everything = False,
) -> int:  # fmt: skip
    """Compare the engine with transformers, layer by layer, through prefill and decode."""
    if sum(source is not None for source in (prompt, prompt_file, needle)) > 1:
        raise ValueError("give only one of --prompt, --prompt-file and --needle")
    text = prompt if prompt_file is None else read_prompt(prompt_file)
    if text == "":
        raise ValueError("the prompt is empty; give some text")
    finish = _finisher(plot, json, quiet, everything)
    from ..parity.checkpoints import align_checkpoint

    options = dtype, device, backend, read_overrides(overrides), offload
    return finish(align_checkpoint(model, text, needle, decode_steps, backward, *options))


def gradcheck(
    model: Annotated[str, Argument(help="A folder or a hub id, or a config file, which gets random weights.")],
    tokens: Annotated[int, Option(min=2, help="The length of the random sequence whose loss is checked.")] = 16,
    samples: Annotated[int | None, Option(min=1, help="Of each large tensor: 24, or 4 in a large model.")] = None,
    only: Annotated[str | None, Option(help="A regular expression for the parameters to check.")] = None,
    dtype: Annotated[str, Option(help="float32, bfloat16, float16 or float64.")] = "float32",
    device: Device = "auto", backend: Backend = "auto", overrides: Overrides = None,
    plot: Plot = None, json: Json = None, quiet: Quiet = False, everything: Everything = False,
) -> int:  # fmt: skip
    """Compare a model's gradients with finite differences in fp64."""
    finish = _finisher(plot, json, quiet, everything)
    from ..parity.checkpoints import gradcheck_checkpoint

    return finish(gradcheck_checkpoint(model, tokens, samples, only, dtype, device, backend, read_overrides(overrides)))


def check(device: Device = "auto", plot: Plot = None, json: Json = None, quiet: Quiet = False) -> int:
    """Compare every kernel with its twin on this GPU, and print a table for a bug report."""
    finish = _finisher(plot, json, quiet, True)
    from .. import parity

    return finish(parity.check(device, use_tqdm=True))


def _finisher(plot: Path | None, json: Path | None, quiet: bool, everything: bool) -> Callable[["Report"], int]:
    """Checks the files now, and returns what prints and saves the report."""
    from ..parity.report import PLOTS, check_destination

    files = [check_destination(file, kinds) for file, kinds in ((json, (".json",)), (plot, PLOTS)) if file is not None]

    def finish(report: "Report") -> int:
        echo(report.verdict if quiet else report.table(None if everything else _ROWS))
        for file in files:
            report.save(file)
        return int(not report.passed)

    return finish

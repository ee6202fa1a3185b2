"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(help="A folder or a Hugging Face hub id.")]
PromptFile = Annotated[Path | None, Option(help="A UTF-8 file with the prompt. Its end is trimmed.")]
Dtype = Annotated[str, Option(help="auto, bfloat16, float16, float32 or float64.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Backend = Annotated[str, Option(help="auto, triton or torch.")]


def read_prompt(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig").rstrip()
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 (byte {error.start}); save it as UTF-8") from None

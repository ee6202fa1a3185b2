"""What each scheme of quantising costs in perplexity, with bitsandbytes' NF4 beside ours."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from typer import Argument, Option

from twinpass import load_model
from twinpass.layers.quantized import quantized_weights
from twinpass.parity.perplexity import perplexity as our_perplexity
from twinpass.parity.perplexity import read_rows
from twinpass.train.data.packing import PackedRow

from .report import MarkdownTable, print_machine

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
SEQ_LEN = 512


def perplexity(
    models: Annotated[list[str] | None, Argument(help="Default: SmolLM2-135M and Granite 3.1 1B-A400M.")] = None,
    tokens: Annotated[int, Option(help="How many tokens to score.")] = 8 * (SEQ_LEN - 1),
) -> None:
    """Score the start of Python's manual with each model, quantised each way. It runs on the CPU, in float32."""
    print_machine(["bitsandbytes"])
    table = MarkdownTable("Model", "Weights", "Perplexity", "Change")
    for model in models or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch, "manual.txt")
            data.write_text(" ".join(" ".join(topics.values()).split()), "utf-8")
            rows = read_rows(model, data, tokens, seq_len=SEQ_LEN)
        unquantised = _ours(model, None, rows)
        table.add_row(model, "not quantised", f"{unquantised:.4f}")
        for scheme in ("fp8_weight_only", "fp8", "int4", "nf4", "bitsandbytes"):
            value = _bitsandbytes(model, rows) if scheme == "bitsandbytes" else _ours(model, scheme, rows)
            table.add_row(model, scheme, f"{value:.4f}", f"{value / unquantised - 1:+.1%}")


def _ours(name: str, scheme: str | None, rows: Sequence[PackedRow]) -> float:
    """Return twinpass's perplexity. With "fp8" the inputs are rounded too, as they are on a GPU."""
    model = load_model(name, "float32", "cpu", quantization=scheme)
    for weight in quantized_weights(model).values():
        weight.rounds_input = scheme == "fp8"
    return our_perplexity(model, rows)


@torch.no_grad()
def _bitsandbytes(name: str, rows: Sequence[PackedRow]) -> float:
    """Return the perplexity of transformers with NF4. It leaves stacked experts alone, so those are rounded here."""
    import bitsandbytes

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, device_map="cpu", quantization_config=config, experts_implementation="eager"
    )
    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = False  # that kernel would compute in bfloat16
    for parameter_name, stack in model.named_parameters():
        if ".experts." in parameter_name and stack.ndim == 3:
            for expert in stack:
                for matrix in expert.chunk(2 if parameter_name.endswith("gate_up_proj") else 1):
                    codes, state = bitsandbytes.functional.quantize_4bit(matrix, quant_type="nf4")
                    matrix.copy_(bitsandbytes.functional.dequantize_4bit(codes, state))
    assert all(row.positions[-1] == len(row.positions) - 1 for row in rows), "each row is one sequence"
    summed_loss = 0.0
    for row in rows:
        token_ids = torch.from_numpy(row.token_ids)[None]
        summed_loss += row.num_targets * float(model(token_ids, labels=token_ids, use_cache=False).loss)
    return math.exp(summed_loss / sum(row.num_targets for row in rows))

"""`align`: checks the arguments, picks the kind of pair, and builds the report."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...checks import integer
from ...engine.input_processor import as_batch
from ...engine.llm import LLM
from ..common.names import NameMap, wrapper_name_map
from ..common.precision import ERROR_FLOOR, dtype_name
from ..report import ROOT, Report, Row
from .attribution import ErrorAttribution
from .engine_pair import EnginePair
from .module_pair import ModulePair
from .pair import AlignOptions, ModelPair
from .runs import AlignmentRuns


def align(
    candidate: nn.Module | LLM,
    reference: nn.Module,
    *inputs: Any,
    backward: bool = False,
    name_map: NameMap = None,
    kwargs: Mapping[str, Any] | None = None,
    dtype: torch.dtype | None = None,
    truth_dtype: torch.dtype | None = None,
    decode_steps: int = 8,
    seed: int = 0,
) -> Report:
    """Compare two models layer by layer, and name the first layer of `candidate` that is wrong.

    Args:
        candidate: The module or the engine under test. Like the reference, it is left as it was.
        reference: A module that is known to be right. If the candidate is quantised, this runs on its dequantised
            weights, so it may be the float model that those were made from.
        inputs: The positional arguments of both modules or, for an `LLM`, the prompts.
        backward: Whether to compare the gradients of floating inputs and of parameters too.
        name_map: A dict or function from the candidate's names to the reference's. None leaves a name out.
        kwargs: The keyword arguments of both modules.
        dtype: The precision that the candidate computes in, if its weights and inputs do not show it.
        truth_dtype: The precision of the truth: by default float64, or float32 for a 16-bit candidate if float64
            would not fit.
        decode_steps: For an `LLM`, how many steps follow each prompt.
        seed: Seeds the grad_output of the backward pass, and any random numbers that the models draw.
    """
    if not isinstance(candidate, nn.Module | LLM):
        raise ValueError(f"the candidate must be an nn.Module or an LLM, not {type(candidate).__name__}")
    if not isinstance(reference, nn.Module):
        raise ValueError(f"the reference must be an nn.Module, not {type(reference).__name__}")
    if dtype not in (None, *ERROR_FLOOR):
        raise ValueError(f"dtype must be torch.bfloat16, float16, float32 or float64, not {dtype!r}")
    if truth_dtype not in (None, torch.float32, torch.float64):
        raise ValueError(f"truth_dtype must be torch.float32 or torch.float64, not {truth_dtype!r}")
    if name_map is None:
        name_map = wrapper_name_map(candidate.model if isinstance(candidate, LLM) else candidate, reference)
    options = AlignOptions(name_map=name_map, dtype=dtype, truth_dtype=truth_dtype, seed=integer("seed", seed))

    if isinstance(candidate, nn.Module):
        pair = ModulePair(candidate, reference, options, args=inputs, kwargs=kwargs, backward=backward)
        return _report(pair, _layer_rows(pair))

    prompts = [prompt for argument in inputs for prompt in as_batch(argument)]
    if kwargs or not prompts:
        raise ValueError("an LLM is aligned on prompts: give strings or token ids, and no kwargs")
    decode_steps = integer("decode_steps", decode_steps, 0)
    return _align_engine(candidate, reference, options, prompts, decode_steps=decode_steps, backward=backward)


def _align_engine(
    llm: LLM, reference: nn.Module, options: AlignOptions, prompts: list[Any], *, decode_steps: int, backward: bool
) -> Report:
    """Compare an engine with a module, once under hooks and once with its fused kernels and CUDA graphs."""
    try:
        pair = EnginePair(llm, reference, options, prompts, decode_steps)
    except FloatingPointError as error:
        # The engine samples nothing from logits that are not finite. Its bare model shows where they begin.
        prompt = prompts[0]
        token_ids = llm.tokenizer.encode(prompt) if llm.tokenizer and isinstance(prompt, str) else prompt
        direct_pair = ModulePair(llm.model, reference, options, args=(torch.as_tensor(token_ids)[None],))
        return _report(direct_pair, [*_layer_rows(direct_pair), Row.failure(ROOT, "fused", str(error))])

    rows = [*_layer_rows(pair), *pair.fused_rows()]
    if backward:  # an engine has no backward pass, so its model is called directly, on the longest sequence
        input_ids = torch.tensor([max(pair.sequences, key=len)[:-1]])
        direct_pair = ModulePair(llm.model, reference, options, args=(input_ids,), backward=True)
        rows += [row for row in _layer_rows(direct_pair) if row.phase == "backward" or row.status == "fail"]
        for note in direct_pair.notes:
            pair.add_note(note)
    return _report(pair, rows)


def _layer_rows(pair: ModelPair) -> list[Row]:
    """Run the two models under hooks, and return a row for each call of a layer in each direction."""
    return ErrorAttribution(AlignmentRuns(pair)).rows()


def _report(pair: ModelPair, rows: list[Row]) -> Report:
    mismatches = [Row.failure(name, "forward", reason) for name, reason in pair.dequantized.mismatches.items()]
    rows = [*mismatches, *rows]
    return Report(f"align, {dtype_name(pair.dtype)} against {dtype_name(pair.truth_dtype)}", rows, pair.notes)

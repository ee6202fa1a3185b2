"""`align`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...checks import integer
from ...engine.input_processor import as_batch
from ...engine.llm import LLM
from ..common.names import NameMap
from ..report.report import Report, Row, dtype_name
from .blame import Verdicts
from .comparison import Evidence
from .engine_pair import EnginePair
from .errors import FLOOR
from .hooks import ROOT
from .module_pair import ModulePair
from .pair import Pair, Settings


def align(
    candidate: nn.Module | LLM, reference: nn.Module, *inputs: Any, backward: bool = False,
    name_map: NameMap = None, kwargs: Mapping[str, Any] | None = None, dtype: torch.dtype | None = None,
    truth_dtype: torch.dtype | None = None, decode_steps: int = 8, seed: int = 0,
) -> Report:  # fmt: skip
    """Compare two models layer by layer, and name the first layer of `candidate` that is wrong.

    Modules are called as `module(*inputs, **kwargs)`. For an `LLM`, the inputs are prompts, and `decode_steps` steps
    follow each. `name_map` turns the candidate's names into the reference's; None leaves one out. `dtype` is the
    precision that the candidate computes in, if its weights and inputs do not show it.
    """
    if not isinstance(candidate, nn.Module | LLM):
        raise ValueError(f"the candidate must be an nn.Module or an LLM, not {type(candidate).__name__}")
    if not isinstance(reference, nn.Module):
        raise ValueError(f"the reference must be an nn.Module, not {type(reference).__name__}")
    if dtype not in (None, *FLOOR):
        raise ValueError(f"dtype must be torch.bfloat16, float16, float32 or float64, not {dtype!r}")
    if truth_dtype not in (None, torch.float32, torch.float64):
        raise ValueError(f"truth_dtype must be torch.float32 or torch.float64, not {truth_dtype!r}")
    settings = Settings(name_map, dtype, truth_dtype, integer("seed", seed))
    if isinstance(candidate, nn.Module):
        pair = ModulePair(candidate, reference, settings, inputs, kwargs or {}, backward)
        return _report(pair, Verdicts(Evidence(pair)).rows())
    prompts = [prompt for given in inputs for prompt in as_batch(given)]
    if kwargs or not prompts:
        raise ValueError("an LLM is aligned on prompts: give strings or token ids, and no kwargs")
    return _align_engine(candidate, reference, settings, prompts, integer("decode_steps", decode_steps, 0), backward)


def _align_engine(
    llm: LLM, reference: nn.Module, settings: Settings, prompts: list[Any], steps: int, backward: bool
) -> Report:
    try:
        pair = EnginePair(llm, reference, settings, prompts, steps)
    except FloatingPointError as error:  # the engine draws nothing from such logits; its model shows where they begin
        ids = llm.tokenizer.encode(prompts[0]) if llm.tokenizer and isinstance(prompts[0], str) else prompts[0]
        whole = ModulePair(llm.model, reference, settings, (torch.as_tensor(ids)[None],), {}, False)
        return _report(whole, [*Verdicts(Evidence(whole)).rows(), Row.failure(ROOT, "fused", str(error))])
    rows = [*Verdicts(Evidence(pair)).rows(), *pair.fused_rows()]
    if backward:
        ids = torch.tensor([max(pair.sequences, key=len)[:-1]])
        trained = ModulePair(llm.model, reference, settings, (ids,), {}, True)
        own = Verdicts(Evidence(trained)).rows()
        rows += [row for row in own if row.phase == "backward" or row.status == "fail"]
        pair.notes |= trained.notes
    return _report(pair, rows)


def _report(pair: Pair, rows: list[Row]) -> Report:
    return Report(f"align, {dtype_name(pair.dtype)} against {dtype_name(pair.truth_dtype)}", rows, list(pair.notes))

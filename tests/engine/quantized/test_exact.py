"""The exact mode on quantised weights, in the interpreter. `test_gpu.py` has every layout at real widths."""

import pytest
from triton.runtime.interpreter import InterpreterBuilder

from tests.support.adapters import randomise
from tests.support.exactness import gap
from tests.support.family_rows import ROWS
from tests.support.interpreter import dot_in_order
from tests.support.oracle import greedy, random_prompts
from tests.support.quantized_layouts import LAYOUTS, as_published, loading_as
from twinpass import LLM, load_model, lora

pytestmark = pytest.mark.interpreter
QUICK = "int4-reordered"


@pytest.fixture(autouse=True)
def _sums_in_order(monkeypatch):
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot_in_order)


def check_exact_mode(folder, layout):
    """Assert that the engine has the trainer's bits, with an adapter and without."""
    options = {"dtype": "float16", "device": "cpu", "backend": "triton", "exact": True}
    with loading_as(as_published(layout), rounds_input=True):
        llm = LLM(folder, max_num_batched_tokens=4, max_num_seqs=2, num_kv_blocks=4, **options)
        trainer = randomise(lora.add(load_model(folder, **options), rank=5))
    llm.update_adapter("tuned", trainer)
    params = [greedy(tokens, logprobs=0, prompt_logprobs=0) for tokens in (2, 1)]
    plain, adapted = llm.generate(random_prompts(2, 4), params, use_tqdm=False, lora=[None, "tuned"])
    assert gap(trainer, [adapted], [1], 1) == 0
    assert gap(llm.model, [plain], [1], 1) == 0


@pytest.mark.parametrize(
    "layout", [pytest.param(layout, marks=() if layout == QUICK else pytest.mark.slow) for layout in LAYOUTS]
)
def test_each_layout_in_a_dense_layer_and_in_experts(tiny, layout):
    sizes = {"hidden_size": 64, "intermediate_size": 160, "moe_intermediate_size": 32, "num_experts": 3}
    check_exact_mode(tiny("qwen3_moe", mlp_only_layers=[0], num_attention_heads=2, **sizes), layout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row_name", "layout"), [("qwen3_5_moe", "fp8-row"), ("qwen3_next", "nf4"), ("gpt_oss", "fp4"), ("phi3", "int4")]
)
def test_families_with_other_projections(tiny, row_name, layout):
    check_exact_mode(tiny(ROWS[row_name].model_type, **ROWS[row_name].tiny), layout)

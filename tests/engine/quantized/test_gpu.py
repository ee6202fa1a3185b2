"""Engines on quantised weights on a GPU, in bf16 at the widths of published models."""

import gc

import pytest
import torch
import triton
from transformers import AutoConfig

from benchmarks.models import write_config
from tests.support.adapters import randomise
from tests.support.exactness import gap, results, shuffled
from tests.support.family_rows import ROWS
from tests.support.oracle import greedy, ids, random_prompts, run
from tests.support.quantized_layouts import LAYOUTS, as_published, loading_as
from tests.support.rule import assert_rule
from twinpass import LLM, SamplingParams, load_model, lora
from twinpass.engine.execution import warm_up
from twinpass.layers import Packed
from twinpass.layers.quantized import quantized_weights, weight_bytes
from twinpass.ops.fp8 import has_fp8_tensor_cores

pytestmark = pytest.mark.gpu

VOCAB = 8192
STEP_TOKENS = 256
DUMMY = {"dtype": "bfloat16", "load_format": "dummy"}
LIMITS = {"max_model_len": 640, "max_num_seqs": 4, "max_num_batched_tokens": STEP_TOKENS, "num_kv_blocks": 48}


@pytest.fixture
def folder(tmp_path):
    """Qwen3-30B-A3B's widths, with one dense layer and one of 16 experts."""
    return write_config(tmp_path, "30B-A3B", num_hidden_layers=2, mlp_only_layers=[0], num_experts=16, vocab_size=VOCAB)


@pytest.fixture
def _few_kernels(monkeypatch):
    """Spare an engine the kernels of sizes that its test does not run."""

    def steps_to_compile(runner):
        adapters = warm_up._adapter_variants(runner)
        return [
            warm_up.dummy_step(runner, tokens, min(tokens, 4), lora=adapter)
            for adapter in adapters
            for tokens in (STEP_TOKENS, 4, 2, 1)
        ]

    monkeypatch.setattr(warm_up, "_steps_to_compile", steps_to_compile)


def loading_in(layout):
    return loading_as(as_published(layout), rounds_input=has_fp8_tensor_cores(torch.device("cuda")))


def assert_hidden_states_obey_the_rule(outputs, twin):
    """Hold the engine to the error rule. `twin` is its model on the torch back end, which in fp32 gives the truth."""
    sequences = [output.prompt_token_ids + output.outputs[0].token_ids[:-1] for output in outputs]

    @torch.no_grad()
    def hidden_states(model):
        token_ids = torch.tensor([token_id for sequence in sequences for token_id in sequence], device=model.device)
        return model.model(token_ids, Packed([len(sequence) for sequence in sequences], model.device, "torch")).cpu()

    ours = torch.cat([output.outputs[0].hidden_states[-1] for output in outputs])
    plain = hidden_states(twin)
    truth = hidden_states(twin.float())
    is_prompt = torch.cat(
        [
            torch.arange(len(sequence)) < len(output.prompt_token_ids)
            for sequence, output in zip(sequences, outputs, strict=True)
        ]
    )
    for rows, name in ((is_prompt, "prefill"), (~is_prompt, "decode")):
        assert_rule(ours[rows], plain[rows], truth[rows], torch.bfloat16, name)


def write_row_config(folder, row_name):
    """Write the config of a family at its real widths, and return the folder."""
    row = ROWS[row_name]
    special_ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    AutoConfig.for_model(row.model_type, **row.real | special_ids | {"vocab_size": VOCAB}).save_pretrained(folder)
    return folder


@pytest.mark.usefixtures("_few_kernels")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_exact_gap_is_zero(folder, layout):
    check_exact_mode(folder, layout)


@pytest.mark.usefixtures("_few_kernels")
@pytest.mark.parametrize(("row_name", "layout"), [("qwen3_5_moe", "int4"), ("gpt_oss", "fp4")])
def test_the_exact_gap_is_zero_with_mixed_formats_and_with_biases(tmp_path, row_name, layout):
    check_exact_mode(write_row_config(tmp_path, row_name), layout)


def check_exact_mode(folder, layout):
    """The first prompt is cut into chunks, the batch shrinks from four rows to one, and the trainer takes it whole."""
    with loading_in(layout):
        llm = LLM(folder, exact=True, max_lora_rank=16, max_loras=1, **DUMMY | LIMITS)
        trainer = randomise(lora.add(load_model(folder, exact=True, **DUMMY), rank=16, alpha=2))
        twin = load_model(folder, backend="torch", **DUMMY)
    llm.update_adapter("tuned", trainer)
    prompts = random_prompts(400, 45, 33, 30, vocab=VOCAB)
    options = {"ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0, "hidden_states": [-1]}
    params = [SamplingParams(max_tokens=tokens, seed=tokens, **options) for tokens in (70, 40, 30, 20)]
    plain = run(llm, prompts, params)
    adapted = llm.generate(prompts, params, use_tqdm=False, lora="tuned")
    gaps = {"plain": gap(llm.model, plain, [1] * 4, 4), "adapted": gap(trainer, adapted, [1] * 4, 4)}
    assert gaps == {"plain": 0, "adapted": 0}
    assert results(plain) != results(adapted)
    mixed = shuffled(llm, prompts, params, ["tuned", None, None, "tuned"], batch=4, seed=0)
    assert results(mixed) == results([adapted[0], plain[1], plain[2], adapted[3]])
    assert_hidden_states_obey_the_rule(plain, twin)


@pytest.mark.usefixtures("_few_kernels")
@pytest.mark.parametrize("scheme", ["int4", "fp8", "nf4"])
def test_graphs_equal_eager_and_survive_new_weights_and_sleep(folder, scheme):
    llm, eager = (LLM(folder, quantization=scheme, enforce_eager=flag, **DUMMY | LIMITS) for flag in (False, True))
    params = greedy(20, logprobs=0, hidden_states=[-1])

    def serve(engine):
        """Run steps that fill their graphs, since padding may choose other kernels."""
        batches = (random_prompts(*[64] * 4, vocab=VOCAB), random_prompts(STEP_TOKENS, vocab=VOCAB, seed=1))
        engine.reset_prefix_cache()
        return [output for prompts in batches for output in run(engine, prompts, params)]

    first = serve(llm)
    assert results(first) == results(serve(eager))
    twin = load_model(folder, backend="torch", quantization=scheme, **DUMMY)
    for name, weight in quantized_weights(llm.engine.whole_model).items():
        twin.get_submodule(name).rounds_input = weight.rounds_input  # The loader sets it for the kernels alone.
    assert_hidden_states_obey_the_rule(first, twin)

    halved = {name: weight / 2 for name, weight in load_model(folder, **DUMMY).named_parameters() if "proj" in name}
    graphs = llm.engine.runner.graphs
    for engine in (llm, eager):
        engine.update_weights(halved)
    second = serve(llm)
    assert llm.engine.runner.graphs is graphs is not None
    assert llm.engine.runner.model_is_unchanged()
    assert results(second) == results(serve(eager)) != results(first)

    del graphs
    gc.collect()
    awake = torch.cuda.memory_allocated()
    llm.sleep()
    assert awake - torch.cuda.memory_allocated() > weight_bytes(llm.model)
    llm.wake_up()
    assert results(serve(llm)) == results(second)


@pytest.mark.usefixtures("_few_kernels")
@pytest.mark.parametrize(("row_name", "layout"), [("qwen3_5", "int4"), ("qwen3_next", "fp8-block")])
def test_gated_delta_net_with_float_gates(tmp_path, row_name, layout):
    write_row_config(tmp_path, row_name)
    with loading_in(layout):
        llm = LLM(tmp_path, **DUMMY | LIMITS)
        twin = load_model(tmp_path, backend="torch", **DUMMY)
    params = [greedy(tokens, hidden_states=[-1]) for tokens in (70, 30)]
    assert_hidden_states_obey_the_rule(run(llm, random_prompts(200, 45, vocab=VOCAB), params), twin)


@pytest.mark.parametrize("scheme", ["int4", "fp8", "nf4"])
def test_a_started_engine_compiles_nothing(folder, scheme, monkeypatch):
    limits = {"max_model_len": 3100, "max_num_batched_tokens": 3000, "num_kv_blocks": 300}
    llm = LLM(folder, quantization=scheme, **DUMMY | limits)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda repr, **_: compiled.append(repr))
    shrinking = [greedy(1 + number // 4) for number in range(256)] + [greedy(67), greedy(68), greedy(69)]
    assert len(ids(run(llm, random_prompts(*[5] * len(shrinking), vocab=VOCAB), shrinking))) == len(shrinking)
    for length in (3, 17, 40, 70, 100, 150, 200, 300, 400, 600, 1100, 1700, 2100, 3000):
        for layers in ([], [1]):  # A layer's hidden states keep a prompt out of the graphs, which would pad it.
            run(llm, random_prompts(length, vocab=VOCAB, seed=length + len(layers)), greedy(2, hidden_states=layers))
    assert compiled == []


@pytest.mark.usefixtures("_few_kernels")
@pytest.mark.parametrize("scheme", ["int4", "fp8"])
def test_the_engine_fills_its_memory_budget_and_stays_within_it(tmp_path, scheme):
    """The weights are those of Qwen3-8B, so a product that decodes one whole needs 192 MiB."""
    folder = write_config(tmp_path, "8B", num_hidden_layers=4, vocab_size=VOCAB)
    budget = 2.5 * 2**30
    utilization = budget / torch.cuda.mem_get_info()[1]
    limits = {"max_model_len": 40_000, "max_num_seqs": 4, "max_num_batched_tokens": 2048}
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    llm = LLM(folder, quantization=scheme, gpu_memory_utilization=utilization, **DUMMY | limits)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for length in (STEP_TOKENS, 1024, 2048):
        run(llm, random_prompts(length, vocab=VOCAB, seed=length), greedy(2))
    assert 0.85 * budget < torch.cuda.max_memory_reserved() - before < 1.1 * budget

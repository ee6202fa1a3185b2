"""An engine on quantised weights, against transformers and PEFT on the same weights dequantised."""

import gc
import weakref
from itertools import cycle

import pytest
import torch
from peft import PeftModel

from tests.support import rwkv_models
from tests.support.adapters import randomise, save_adapter
from tests.support.exactness import gap
from tests.support.family_rows import ROWS
from tests.support.oracle import assert_idle, assert_matches, everything, greedy, random_prompts, reference_model, run
from tests.support.quantized_layouts import LAYOUTS, as_published, loading_as
from tests.support.rule import error
from twinpass import LLM, load_model, lora
from twinpass.compat import nanovllm, sglang
from twinpass.engine.execution.distinct_layers import distinct_layers
from twinpass.layers.quantized import quantized_weights
from twinpass.layers.residual import Sublayer
from twinpass.layers.state.gated_delta import DeltaSequences

SMALL = {"block_size": 8, "num_kv_blocks": 24, "max_model_len": 96, "max_num_seqs": 4, "max_num_batched_tokens": 32}
PROMPTS = random_prompts(40, 3)


def engine(folder, **options):
    return LLM(folder, **{"device": "cpu", "skip_tokenizer_init": True} | SMALL | options)


def dequantised_reference(folder, model):
    """Return transformers' model of a folder, with the values of a quantised model's weights."""
    reference = reference_model(folder, attn_implementation="eager")
    for name, weight in quantized_weights(model).items():
        is_gpt_oss = reference.config.model_type == "gpt_oss" and weight.ndim == 3
        reference.get_parameter(name).data = weight.dequantize().mT if is_gpt_oss else weight.dequantize()
    return reference


def layouts_in_turn():
    """Return a `layout_of` by which no two neighbouring weights can be stacked, and some stay floats."""
    layouts = cycle([LAYOUTS["fp8-row"], None, *(LAYOUTS[name] for name in ("int4-zeros", "nf4", "int8", "fp4"))])
    return lambda _: next(layouts)


def assert_same_outputs(outputs, expected):
    for output, truth in zip(outputs, expected, strict=True):
        assert output.outputs[0].token_ids == truth.outputs[0].token_ids
        assert error(output.outputs[0].token_logprobs, truth.outputs[0].token_logprobs) < 1e-5
        assert error(output.outputs[0].hidden_states[-1], truth.outputs[0].hidden_states[-1]) < 1e-5


@pytest.mark.parametrize(("row_name", "scheme"), list(zip(ROWS, cycle(["int4", "fp8", "nf4"]))))
def test_every_family_serves_its_dequantised_weights(tiny, row_name, scheme):
    row = ROWS[row_name]
    folder = tiny(row.model_type, **row.tiny)
    llm = engine(folder, quantization=scheme, config_overrides=row.overrides)
    assert {weight.format for weight in quantized_weights(llm.model).values()} == {scheme}
    prompts = random_prompts(max(40, row.min_length), max(3, row.min_length))
    assert_matches(run(llm, prompts, everything(3)), dequantised_reference(folder, llm.model))


@pytest.mark.parametrize("kind", ["rwkv7", "rwkv_x", "mhc"])
def test_families_that_transformers_lacks_serve_their_dequantised_weights(tiny, tmp_path, kind):
    options = {"config_overrides": {"hc_streams": 2}} if kind == "mhc" else {}
    sizes = rwkv_models.SPARSE if kind == "rwkv_x" else {}
    folder = tiny() if kind == "mhc" else rwkv_models.save_random(tmp_path, **sizes)
    quantised = engine(folder, quantization="int4", **options)
    floats = engine(folder, **options)
    floats.update_weights({name: weight.dequantize() for name, weight in quantized_weights(quantised.model).items()})
    assert_same_outputs(run(quantised, PROMPTS, everything(3)), run(floats, PROMPTS, everything(3)))


@pytest.mark.parametrize("row_name", ["qwen2", "qwen3_5", "qwen3_next"])
@pytest.mark.parametrize("layouts", ["as published", "all mixed"])
def test_projections_of_mixed_formats_stay_on_the_fused_path(tiny, tmp_path, monkeypatch, row_name, layouts):
    folder = tiny(ROWS[row_name].model_type, **ROWS[row_name].tiny)
    adapter = save_adapter(folder, tmp_path)
    with loading_as(as_published("int4-reordered") if layouts == "as published" else layouts_in_turn()):
        llm = engine(folder)
    sublayers = [module for module in llm.model.modules() if isinstance(module, Sublayer)]
    assert any(len(sublayer.stacked) > 1 for sublayer in sublayers) or (row_name, layouts) == ("qwen2", "as published")
    for sublayer in sublayers:  # `forward` is the plain path. It stays the class's own, or nothing would be fused.
        monkeypatch.setattr(type(sublayer), "__call__", lambda *_: pytest.fail("a sublayer took the plain path"))
    gates_apart = []
    fused_decode = DeltaSequences.fused_decode
    monkeypatch.setattr(
        DeltaSequences, "fused_decode", lambda *args: gates_apart.append(args[-1] is not None) or fused_decode(*args)
    )
    params = [everything(2), everything(4)]  # The last steps have one row.
    plain = run(llm, PROMPTS, params)
    adapted = llm.generate(PROMPTS, params, use_tqdm=False, lora=adapter)
    if row_name != "qwen2":
        assert set(gates_apart) == {layouts == "as published" or row_name == "qwen3_next"}
    reference = dequantised_reference(folder, llm.model)
    assert_matches(plain, reference)
    assert_matches(adapted, PeftModel.from_pretrained(reference, adapter).eval())


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.parametrize("row_name", ["qwen2", "qwen3_5_moe", "gemma3"])
def test_the_kernels_on_projections_of_mixed_formats(tiny, tmp_path, row_name):
    folder = tiny(ROWS[row_name].model_type, **ROWS[row_name].tiny | {"hidden_size": 96})
    adapter = save_adapter(folder, tmp_path)
    with loading_as(as_published("int4") if row_name == "qwen3_5_moe" else layouts_in_turn()):
        llm = engine(folder, backend="triton")
    prompts = random_prompts(5, 3)
    params = [everything(2), everything(3)]  # The last step has one row.
    adapted, plain = llm.generate(prompts, params, use_tqdm=False, lora=[adapter, None])
    plain_first, adapted_last = llm.generate(prompts, params, use_tqdm=False, lora=[None, adapter])
    reference = dequantised_reference(folder, llm.model)
    assert_matches([plain, plain_first], reference)
    assert_matches([adapted, adapted_last], PeftModel.from_pretrained(reference, adapter).eval())


@pytest.mark.parametrize("row_name", ["qwen3_moe", "gpt_oss"])
def test_adapters_from_files_and_from_a_trainer(tiny, tmp_path, row_name):
    folder = tiny(ROWS[row_name].model_type, **ROWS[row_name].tiny)
    trainer = randomise(lora.add(load_model(folder, device="cpu", quantization="nf4"), rank=3))
    lora.save(trainer, tmp_path)
    llm = engine(folder, quantization="nf4", max_lora_rank=4)
    llm.update_adapter("tuned", trainer)
    *adapted, plain = llm.generate([PROMPTS[0]] * 3, everything(3), use_tqdm=False, lora=[tmp_path, "tuned", None])
    reference = dequantised_reference(folder, llm.model)
    assert_matches([plain], reference)
    assert_matches(adapted, PeftModel.from_pretrained(reference, tmp_path).eval())


def test_an_adapter_from_a_base_that_was_quantised_otherwise_draws_one_warning(tiny, tmp_path, caplog):
    lora.save(lora.add(load_model(tiny(), device="cpu", quantization="nf4"), rank=2), tmp_path)
    for scheme, warnings in (("nf4", 0), ("fp8", 1)):
        llm = engine(tiny(), quantization=scheme)
        for _ in range(2):
            llm.generate([1, 2], greedy(1), use_tqdm=False, lora=tmp_path)
        assert caplog.text.count("was trained on nf4 weights") == warnings


def test_the_engines_own_model_trains_an_adapter(tiny):
    llm = engine(tiny("qwen3_moe"), quantization="int4")
    model = lora.add(llm.model, rank=2)
    before = run(llm, PROMPTS[:1], greedy(3, logprobs=0))[0]
    sequence = before.prompt_token_ids + before.outputs[0].token_ids
    optimiser = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    (-model.token_logprobs([sequence])[0][-3]).backward()
    optimiser.step()
    after = run(llm, PROMPTS[:1], greedy(3, logprobs=0))
    assert after[0].num_cached_tokens == 0
    assert after[0].outputs[0].token_logprobs[0] > before.outputs[0].token_logprobs[0]
    assert gap(model, after, [1], 1) < 1e-4


def test_hooks_offload_and_the_pruned_last_layer(tiny):
    llm = engine(tiny(), quantization="int4")
    reference = dequantised_reference(tiny(), llm.model)
    assert llm.engine.runner.prunable_state is not None
    assert_matches(run(llm, PROMPTS, greedy(3, logprobs=1)), reference)
    offloaded = engine(tiny(), quantization="int4", enable_cpu_offload=True, num_kv_blocks=2)
    assert_matches(run(offloaded, PROMPTS, everything(3)), reference)
    for model in (llm.model, reference):
        model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda _, __, output: output.flip(-1))
    assert_matches(run(llm, PROMPTS, everything(3)), reference)
    assert_idle(llm)


def test_a_change_to_codes_or_scales_empties_the_prefix_cache(tiny):
    llm = engine(tiny(), quantization="int4")
    weight = llm.model.model.layers[0].self_attn.v_proj.weight
    for change in (lambda: weight.scales.data.mul_(2), lambda: weight.codes.data[3].zero_()):
        run(llm, PROMPTS[:1], greedy(1))
        assert run(llm, PROMPTS[:1], greedy(1))[0].num_cached_tokens
        change()
        outputs = run(llm, PROMPTS[:1], greedy(2, logprobs=1))
        assert outputs[0].num_cached_tokens == 0
        assert_matches(outputs, dequantised_reference(tiny(), llm.model))


def test_switching_the_rounding_of_inputs_makes_graphs_and_prefixes_stale(tiny):
    llm = engine(tiny(), quantization="fp8")
    run(llm, PROMPTS[:1], greedy(1))
    llm.model.model.layers[0].mlp.down_proj.weight.rounds_input = True
    assert not llm.engine.runner.model_is_unchanged()
    assert run(llm, PROMPTS[:1], greedy(1))[0].num_cached_tokens == 0


def test_each_weight_is_held_once_and_counted_and_closing_frees_it(tiny):
    llm = engine(tiny(), quantization="fp8")
    model = llm.model
    matrices = [matrix.weight for module in model.modules() for matrix in getattr(module, "stacked", ())]
    tensors = [
        *model.parameters(),
        *(tensor for weight in quantized_weights(model).values() for tensor in weight.buffers()),
        *(tensor for matrix in matrices for tensor in matrix.buffers()),
    ]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    assert llm.engine.runner.weight_bytes == sum(storages.values())
    codes = weakref.ref(matrices[0].codes.untyped_storage())
    del model, matrices, tensors
    llm.close()
    gc.collect()
    assert codes() is None


@pytest.mark.parametrize(
    "change", [{"format": "nf4"}, {"group_size": 40}, {"scales_dtype": torch.float16}, {"has_zeros": True}], ids=str
)
def test_the_warm_up_runs_a_layer_that_differs_only_in_format(tiny, change):
    usual = LAYOUTS["int4"]._replace(group_size=64)
    with loading_as(lambda name: usual._replace(**change) if "layers.3.mlp.down" in name else usual):
        layers = list(load_model(tiny(num_hidden_layers=6), device="cpu").model.layers)
    assert distinct_layers(layers) == [layers[number] for number in (0, 1, 3, 4)]


def test_other_engines_interfaces_take_quantization(tiny):
    expected = run(engine(tiny(), quantization="nf4"), PROMPTS[:1], greedy(8))[0].outputs[0].token_ids
    assert expected != run(engine(tiny()), PROMPTS[:1], greedy(8))[0].outputs[0].token_ids
    options = {"quantization": "nf4", "device": "cpu", "num_kv_blocks": 8}
    with sglang.Engine(model_path=tiny(), **options) as llm:
        params = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        assert llm.generate(input_ids=PROMPTS[0], sampling_params=params)["output_ids"] == expected
    llm = nanovllm.LLM(tiny(), quantization="nf4", device="cpu", num_kvcache_blocks=2)
    assert llm.generate(PROMPTS[:1], greedy(8), use_tqdm=False)[0]["token_ids"] == expected

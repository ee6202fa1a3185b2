"""`quantization=`: float weights are rounded a tensor at a time as they are read or drawn."""

import re

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support import rwkv_models
from tests.support.family_rows import ROWS
from tests.support.quantized_files import edit_tensors, layouts_of
from twinpass import load_model
from twinpass.layers.quantized import quantized_weights
from twinpass.models.load import ModelLoader
from twinpass.ops.quantized import quantize
from twinpass.ops.quantized.quantizers import SCHEMES

UP_PROJ = "model.layers.1.mlp.up_proj.weight"


def load(folder, dtype="auto", **options):
    return load_model(folder, dtype, device="cpu", **options)


def assert_is_rounded(model, floats, scheme):
    """Assert that each quantised weight is `quantize` of the float model's, and that the others are its own."""
    weights = quantized_weights(model)
    assert weights
    for name, parameter in floats.named_parameters():
        if name not in weights:
            assert torch.equal(model.get_parameter(name), parameter), name
            continue
        is_transposed = getattr(floats.get_submodule(name.rpartition(".")[0]), "transposed", False)
        expected = quantize(parameter.mT if is_transposed else parameter, scheme)
        assert torch.equal(weights[name].dequantize(), expected.dequantize()), name


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize(("row_name", "scheme"), [("qwen3_moe", "nf4"), ("gpt_oss", "int4"), ("qwen3_5_moe", "fp8")])
def test_the_weights_are_those_of_the_float_model_rounded(tiny, row_name, scheme, load_format):
    folder = tiny(ROWS[row_name].model_type, **ROWS[row_name].tiny)
    model = load(folder, quantization=scheme, load_format=load_format)
    assert_is_rounded(model, load(folder, load_format=load_format), scheme)
    floats = [name for name, parameter in model.named_parameters() if parameter.ndim > 1]
    assert all(re.search(r"embed|head|router|gate\.|in_proj_[ab]\.|conv1d|bias", name) for name in floats)
    assert not [name for name in layouts_of(model) if re.search(r"head|router|gate\.|in_proj_[ab]\.", name)]


@pytest.mark.parametrize("stored_as", ["folder", "pth", "dummy"])
def test_rwkv_keeps_its_low_rank_projections(tmp_path, stored_as):
    source = rwkv_models.save_random(tmp_path)
    if stored_as == "pth":
        source = tmp_path / "model.pth"
        torch.save(rwkv_models.authors_tensors(), source)
    options = {"load_format": "dummy"} if stored_as == "dummy" else {}
    model = load(source, quantization="int4", **options)
    assert {name.split(".")[-2] for name in layouts_of(model)} == {"receptance", "key", "value", "output"}
    assert_is_rounded(model, load(source, **options), "int4")
    assert model(torch.arange(5)[None]).logits.isfinite().all()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_widening_the_model_changes_no_code_or_scale(copy, scheme):
    folder = copy()
    edit_tensors(folder, lambda tensors: tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()}))
    narrow, wide = (quantized_weights(load(folder, dtype, quantization=scheme)) for dtype in ("bfloat16", "float32"))
    for name, weight in wide.items():
        torch.testing.assert_close(weight.state_dict(), narrow[name].state_dict(), rtol=0, atol=0)
        assert (weight.dtype, narrow[name].dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nf4_equals_what_transformers_makes_with_bitsandbytes(tiny, dtype):
    functional = pytest.importorskip("bitsandbytes.functional")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    with torch.compiler.set_stance("force_eager"):
        oracle = AutoModelForCausalLM.from_pretrained(tiny(), dtype=dtype, quantization_config=config, device_map="cpu")
        expected = {
            name: functional.dequantize_4bit(parameter.data, parameter.quant_state)
            for name, parameter in oracle.named_parameters()
            if hasattr(parameter, "quant_state")
        }
    weights = quantized_weights(load(tiny(), dtype, quantization="nf4"))
    torch.testing.assert_close(
        {name: weight.dequantize() for name, weight in weights.items()}, expected, rtol=0, atol=0
    )


class PeakMemory(TorchDispatchMode):
    """Tracks the most bytes that are held at once in tensors that torch's operators have made on the CPU."""

    def __init__(self):
        super().__init__()
        self.live = {}
        self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_cpu and not operator.is_view:
            storage = result.untyped_storage()
            self.live[storage.data_ptr()] = (StorageWeakRef(storage), storage.nbytes())
            self.live = {address: entry for address, entry in self.live.items() if not entry[0].expired()}
            self.peak = max(self.peak, sum(nbytes for _, nbytes in self.live.values()))
        return result


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_float_model_is_never_whole(tiny, load_format):
    folder = tiny("qwen3", num_hidden_layers=8, hidden_size=128, intermediate_size=256)
    float_bytes = sum(parameter.nbytes for parameter in load(folder).parameters())
    with PeakMemory() as memory:
        load(folder, quantization="int4", load_format=load_format)
    assert float_bytes / 8 < memory.peak < float_bytes / 2


def test_keep_float_leaves_the_weights_that_it_matches(tiny):
    def build(*keep_float):
        return ModelLoader.read(tiny(), device="cpu", quantization="int4", keep_float=keep_float).build()

    kept = layouts_of(build()).keys() - layouts_of(build(r"1\.mlp\.up", "o_proj")).keys()
    assert kept == {UP_PROJ, *(f"model.layers.{layer}.self_attn.o_proj.weight" for layer in (0, 1))}
    with pytest.raises(ValueError, match="'upp_proj', which is in no quantised weight's name"):
        build("upp_proj")


@pytest.mark.parametrize(("value", "dtype"), [(torch.nan, "float32"), (-torch.inf, "float32"), (1e6, "float16")])
def test_a_weight_that_is_not_finite_is_refused_by_name(copy, value, dtype):
    folder = copy()
    edit_tensors(folder, lambda tensors: tensors[UP_PROJ][7, 7].fill_(value))
    with pytest.raises(ValueError, match=f"{UP_PROJ}, as torch.{dtype}: .* NaN or infinity"):
        load(folder, dtype, quantization="nf4")

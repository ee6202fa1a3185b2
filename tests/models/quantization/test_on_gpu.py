"""A GPU quantises and reads weights into the very bits that the CPU does."""

import pytest
import torch

from tests.support.quantized_files import awq, fp8, gptq, quantize_checkpoint
from twinpass import load_model
from twinpass.layers.quantized import quantized_weights
from twinpass.ops.fp8 import has_fp8_tensor_cores
from twinpass.ops.quantized.quantizers import round_to_format

pytestmark = pytest.mark.gpu


def assert_same_buffers(on_gpu, on_cpu):
    assert on_gpu.state_dict().keys() == on_cpu.state_dict().keys()
    assert all(tensor.is_cuda for tensor in (*on_gpu.parameters(), *on_gpu.buffers()))
    for name, tensor in on_gpu.state_dict().items():
        assert torch.equal(tensor.cpu(), on_cpu.state_dict()[name]), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rounding_does_not_depend_on_the_device(dtype):
    weight = (torch.randn(3, 301, 1000) * torch.logspace(-6, 1, 301)[:, None]).to(dtype)
    weight[0, :2] = 0
    for format, group_size in (("fp8", 1000), ("int4", 128), ("int8", 32), ("nf4", 64), ("fp4", 32)):
        on_gpu = round_to_format(weight.cuda(), format, group_size)
        assert_same_buffers(on_gpu, round_to_format(weight, format, group_size))


@pytest.mark.parametrize("kind", [fp8((16, 32)), awq(), gptq(sym=False, desc_act=True)], ids=["fp8", "awq", "gptq"])
def test_reading_does_not_depend_on_the_device(tiny, tmp_path, kind):
    folder, _ = quantize_checkpoint(tiny("qwen3_moe"), tmp_path, kind)
    assert_same_buffers(load_model(folder, "bfloat16", "cuda"), load_model(folder, "bfloat16", "cpu"))


@pytest.mark.parametrize("scheme", ["nf4", "int4"])
def test_a_gpu_quantises_and_reads_back_what_the_cpu_saves(tiny, tmp_path, scheme):
    source = tiny("qwen3_moe", hidden_size=64, moe_intermediate_size=32)
    on_cpu = load_model(source, "bfloat16", "cpu", quantization=scheme)
    on_cpu.save_pretrained(tmp_path)
    assert_same_buffers(load_model(source, "bfloat16", "cuda", quantization=scheme), on_cpu)
    assert_same_buffers(load_model(tmp_path, "bfloat16", "cuda"), load_model(tmp_path, "bfloat16", "cpu"))


def test_fp8_rounds_its_input_only_on_the_tensor_cores(tiny):
    def rounds_input(**options):
        return {weight.rounds_input for weight in quantized_weights(load_model(tiny(), "bf16", **options)).values()}

    assert rounds_input(quantization="fp8") == {has_fp8_tensor_cores(torch.device("cuda"))}
    assert rounds_input(quantization="fp8_weight_only") == {False}
    assert rounds_input(quantization="fp8", backend="torch") == {False}

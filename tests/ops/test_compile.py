import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.kernels import launched_kernels
from tests.support.sass import overwritten_operands

SHARED_MEMORY = 232_448
# The bytes of registers that a kernel may spill, where that makes it faster.
SPILLS = {
    "_delta_solve": 32,
    "_delta_decode": 64,
    "_delta_block_gradients": 336,
    "_wkv7_reader_gradients": 128,
    "_wkv7_writer_gradients": 208,
    "_wkv7_hopper_scan": 64,
    "_wkv7_scan": 64,
    "_moba_key_gradients": 128,
    "_keys_backward": 64,
    "_gated_backward": 32,
    "_moe_swiglu_backward": 32,
    "_hopper_few_rows": 48,  # with GELU, after its loop; it spills nothing under Triton 3.6
    "_hopper_fp8_product": 64,
    "_hopper_fp8_blocks": 144,  # between tiles, and in the loop for weights whose rows do not share scales
    "_hopper_prefill": 16,
    "_hopper_queries_backward": 32,
    "_hopper_keys_backward": 128,
}


def compile_all(*arch):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["TRITON_DEFAULT_FP_FUSION"] = "0"  # which is to become the default
    command = [sys.executable, "-m", "tests.support.compile_sm90", *arch]
    return json.loads(subprocess.check_output(command, env=env, cwd=Path(__file__).parents[2]))


@pytest.fixture(scope="module")
def report():
    return compile_all()


def test_every_kernel_compiles_for_sm_90(report):
    assert {kernel["name"] for kernel in report["kernels"]} == launched_kernels()


def test_kernels_fit_the_chip(report):
    for kernel in report["kernels"]:
        assert kernel["shared"] <= SHARED_MEMORY, kernel
        assert kernel["stack"] <= SPILLS.get(kernel["name"], 0), kernel
        assert kernel["waits"], kernel
        if kernel["name"] in ("_prefill", "_hopper_prefill", "_decode", "_few_rows"):
            assert kernel["tensor_cores"] == (kernel["dtype"] != "*fp32"), kernel  # and fp32 is never TF32


def test_no_buffer_takes_the_memory_of_a_barrier(report):
    assert [kernel["name"] for kernel in report["kernels"] if not kernel["keeps_its_barriers"]] == []


def test_a_consumers_warps_meet_before_it_hands_a_buffer_back(report):
    assert {kernel["arrives_together"] for kernel in report["kernels"] if kernel["name"].startswith("_hopper")} == {
        True
    }


def test_no_product_loses_its_operand_while_it_runs(report):
    checked = [kernel for kernel in report["kernels"] if kernel["overwritten_operands"] is not None]
    assert {"_hopper_prefill", "_moe_lora_shrink", "_moe_quantized_forward"} <= {kernel["name"] for kernel in checked}
    assert [kernel for kernel in checked if kernel["overwritten_operands"]] == []


@pytest.mark.parametrize(("may_remain", "expected"), [(0, []), (1, [0x10])])
def test_an_operand_that_the_next_step_overwrites_is_found(may_remain, expected):
    sass = f"""
        /*0010*/ LDG.E.64 R6, desc[UR4][R2.64] ;
        /*0020*/ HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR8], R24, gsb0 ;
        /*0030*/ WARPGROUP.DEPBAR.LE gsb0, {may_remain:#x} ;
        /*0040*/ @P0 BRA 0x10 ;
    """
    assert overwritten_operands(sass) == expected


def test_no_kernel_depends_on_tritons_default_for_fp_fusion(report):
    assert all(kernel["fp_fusion"] for kernel in report["kernels"])


def test_a_new_length_compiles_nothing(report):
    assert report["recompiled"] == 0


@pytest.mark.slow
def test_kernels_fit_a_card_with_99_kb_of_shared_memory():
    for kernel in compile_all("89")["kernels"]:
        assert kernel["shared"] <= 99 * 1024, kernel
        assert not kernel["waits"], kernel

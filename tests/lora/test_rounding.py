"""A merge says so when 16 bits round away the adapter's update."""

import re

import pytest
import torch

from tests.support.adapters import randomise
from twinpass import load_model, lora
from twinpass.lora.targets import find_targets


def reported_shares(caplog):
    return [float(percent) / 100 for percent in re.findall(r"keeps only about ([\d.]+)%", caplog.text)]


def test_the_reported_share_is_that_of_the_merged_weights(tiny, caplog):
    model = randomise(lora.add(load_model(tiny("qwen3_moe"), "bfloat16", "cpu"), rank=4, alpha=0.01))
    targets = [target for target in find_targets(model).values() if target.adapter is not None]
    updates = torch.cat([(target.adapter.scale * target.adapter.B @ target.adapter.A).flatten() for target in targets])
    before = torch.cat([target.weight.float().flatten() for target in targets])
    lora.merge(model)
    changes = torch.cat([target.weight.float().flatten() for target in targets]) - before
    assert reported_shares(caplog) == [pytest.approx((changes @ updates / (updates @ updates)).item(), abs=0.02)]


@pytest.mark.parametrize(
    ("alpha", "dtype", "quantization", "warns"),
    [(1e-3, "auto", None, True), (1e-3, "auto", "nf4", True), (1e-3, "float32", None, False), (4, "auto", None, False)],
)
def test_merging_files_warns_once_of_a_lost_update(tiny, tmp_path, caplog, alpha, dtype, quantization, warns):
    load_model(tiny(hidden_size=64, intermediate_size=128), "bfloat16", "cpu").save_pretrained(tmp_path / "base")
    model = load_model(tmp_path / "base", "bfloat16", "cpu", quantization=quantization)
    lora.save(randomise(lora.add(model, rank=4, alpha=alpha)), tmp_path / "adapter")
    lora.merge_and_save(tmp_path / "adapter", tmp_path / "merged", dtype=dtype)
    assert len(reported_shares(caplog)) == warns
    assert ("--dtype float32" in caplog.text) == warns

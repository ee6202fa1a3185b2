"""QLoRA from the command line: a run from a YAML file, and the two ways to merge its adapter."""

import torch

from tests.support.adapters import loaded_by_peft
from tests.support.oracle import reference_model
from tests.support.rule import error
from twinpass import load_model, lora

IDS = torch.arange(9)[None]


def test_train_export_and_merge(twinpass, tiny, tmp_path):
    base = tiny("qwen3_moe")
    run = tmp_path / "run"
    (tmp_path / "data.txt").write_text("\n".join(f"Line {number} of a few." for number in range(12)))
    (tmp_path / "run.yaml").write_text("quantization: int4\nlora-rank: 4\nlora-expert-rank: 2\nseq-len: 16\nlr: 1e-2\n")
    arguments = ["train", "--config", tmp_path / "run.yaml", "--model", base, "--data", tmp_path / "data.txt"]
    code, output, _ = twinpass(*arguments, "--dry-run")
    assert not code
    assert "Example 1" in output
    assert not twinpass(*arguments, "--quantization", "nf4", "--steps", 1, "--device", "cpu", "--out", run)[0]

    trained = lora.load(load_model(base, device="cpu", quantization="nf4"), run)
    assert trained.model.layers[0].mlp.experts.lora["down_proj"].A.shape[1] == 2
    assert not twinpass("export", run, "--merge", "--out", tmp_path / "trained")[0]
    assert error(reference_model(tmp_path / "trained")(IDS).logits, trained(IDS).logits) < 1e-5
    assert not twinpass("merge", run, "--quantization", "none", "--out", tmp_path / "original")[0]
    assert error(reference_model(tmp_path / "original")(IDS).logits, loaded_by_peft(base, run)(IDS).logits) < 1e-5

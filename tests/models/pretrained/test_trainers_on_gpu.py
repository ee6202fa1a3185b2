"""The three trainers in bfloat16 on the Triton back end, against their runs on the twins in float32."""

import pytest
import torch

from tests.support.rule import error
from tests.support.trainers import logged, make_trainer
from twinpass import load_model, lora

pytestmark = pytest.mark.gpu
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32, "intermediate_size": 64}


@pytest.mark.parametrize(
    ("kind", "has_adapter", "dtype", "arguments"),
    [
        ("trainer", False, "float32", {"padding_side": "left"}),
        ("sft", True, "bfloat16", {"packing": True, "max_length": 40}),
        ("dpo", True, "bfloat16", {}),
    ],
    ids=["trainer", "sft", "dpo"],
)
def test_a_run_in_bfloat16_follows_float32(tiny, tmp_path, kind, has_adapter, dtype, arguments):
    folder = tiny(**SMALL)

    def load(backend, dtype):
        model = load_model(folder, dtype, "cuda", backend)
        torch.manual_seed(0)
        return lora.add(model) if has_adapter else model

    def trained_weights(model):
        return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad])

    def train(model, bf16):
        start = trained_weights(model)
        options = {"use_cpu": False, "gradient_checkpointing": True, "eval_strategy": "steps", "learning_rate": 0.01}
        trainer = make_trainer(kind, model, folder, tmp_path / "run", bf16=bf16, **options, **arguments)
        trainer.train()
        return trainer, trained_weights(model) - start

    expected, expected_update = train(load("torch", "float32"), bf16=False)
    model = load("triton", dtype)
    trainer, update = train(model, bf16=True)
    for name in ("loss", "eval_loss"):
        assert error(logged(trainer, name), logged(expected, name)) < 0.02
    assert error(update, expected_update) < 0.1

    trainer.save_model(tmp_path / "saved")
    saved = load_model(folder if has_adapter else tmp_path / "saved", dtype, "cuda")
    if has_adapter:
        lora.load(saved, tmp_path / "saved")
    assert torch.equal(trained_weights(saved), trained_weights(model))

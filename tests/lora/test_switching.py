"""A model without its adapter is its base, and with a frozen copy is what it was when the copy was made."""

import pytest
import torch

from twinpass import load_model, lora

IDS = torch.arange(3, 15).view(2, 6)


def train_a_little(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_the_adapter_is_switched_off_and_swapped(tiny, family):
    model = load_model(tiny(family), device="cpu")
    base_logits = model(IDS).logits
    train_a_little(lora.add(model, rank=4))
    starting_logits = model(IDS).logits
    starting_adapter = lora.frozen_copy(model)
    train_a_little(model)
    trained_logits = model(IDS).logits
    parameters = list(model.named_parameters())
    assert not torch.allclose(starting_logits, base_logits)
    assert not torch.allclose(starting_logits, trained_logits)

    with lora.swapped(model, starting_adapter):
        with lora.disabled(model):
            assert torch.equal(model(IDS).logits, base_logits)
        logits = model(IDS).logits
    assert torch.equal(logits, starting_logits)
    assert not logits.requires_grad
    with pytest.raises(ZeroDivisionError), lora.disabled(model):
        raise ZeroDivisionError
    assert torch.equal(model(IDS).logits, trained_logits)
    assert list(model.named_parameters()) == parameters


def test_a_copy_of_another_models_adapter_is_refused(tiny):
    adapter_copy = lora.frozen_copy(lora.add(load_model(tiny("qwen3_moe"), device="cpu")))
    with pytest.raises(ValueError, match="which this model lacks"), lora.swapped(load_model(tiny()), adapter_copy):
        pass

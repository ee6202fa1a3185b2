"""Random adapters, and PEFT as their oracle."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from twinpass import load_model, lora

from .oracle import reference_model

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def randomise(model, seed=0):
    """Give the model's adapters, ours or PEFT's, random values. A new adapter's B is zero, which would hide it."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if ".lora" in name:
            parameter.data.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model


def peft_model(folder, dtype=torch.float32, **config):
    """Return transformers' model with a random adapter of PEFT's, by default on the attention and the experts."""
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": ATTENTION, "target_parameters": EXPERTS}
    model = get_peft_model(reference_model(folder, dtype), LoraConfig(**(defaults | config)))
    return randomise(model).eval()


def loaded_by_peft(folder, adapter, **options):
    """Return transformers' model of `folder`, with the adapter that PEFT reads from the folder `adapter`."""
    return PeftModel.from_pretrained(reference_model(folder, **options), adapter).eval()


def save_adapter(folder, target, seed=0, *, rank=3, alpha=5, **options):
    """Save a random adapter for the model of `folder` into the folder `target`. The options go to `lora.add`."""
    model = lora.add(load_model(folder, device="cpu"), rank=rank, alpha=alpha, **options)
    lora.save(randomise(model, seed), target)
    return target

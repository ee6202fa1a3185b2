"""Random adapters, and PEFT as their oracle."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from twinpass import load_model, lora

from .oracle import reference_model

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def randomise(model, seed=0):
    """A B of zero would hide the adapter."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if ".lora" in name:
            parameter.data.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model


def peft_model(folder, dtype=torch.float32, **config):
    config = {"r": 3, "lora_alpha": 5, "target_modules": ATTENTION, "target_parameters": EXPERTS} | config
    return randomise(get_peft_model(reference_model(folder, dtype), LoraConfig(**config))).eval()


def loaded_by_peft(folder, adapter):
    return PeftModel.from_pretrained(reference_model(folder), adapter).eval()


def save_adapter(folder, target, seed=0, **options):
    lora.save(randomise(lora.add(load_model(folder, device="cpu"), **{"rank": 3, "alpha": 5} | options), seed), target)
    return target

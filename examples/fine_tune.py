"""Teach a model one fact with LoRA, then serve it with and without: `python examples/fine_tune.py [MODEL]`."""

import sys
import tempfile

import torch

from twinpass import LLM, SamplingParams, load_model, lora

model_name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
prompt = "The password is"
answer = " plum"

with LLM(model_name, max_model_len=64) as llm, tempfile.TemporaryDirectory() as adapter_folder:
    input_ids = torch.tensor([llm.tokenizer.encode(prompt + answer)])
    model = lora.add(load_model(model_name), rank=8, alpha=16).train()
    adapter_weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(adapter_weights, lr=3e-3)
    for step in range(100):
        loss = model(input_ids, labels=input_ids).loss
        print(f"step {step}: loss {loss.item():.2f}")
        if loss < 0.1:
            break
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    lora.save(model, adapter_folder)

    # One batch runs the prompt twice: without an adapter, and with the new one.
    outputs = llm.generate([prompt] * 2, SamplingParams(temperature=0, max_tokens=5), lora=[None, adapter_folder])
    for kind, output in zip(("base", "adapted"), outputs, strict=True):
        print(f"{kind}: {prompt}{output.outputs[0].text}")

"""Teach a model one fact with LoRA, then serve it with and without: `python examples/fine_tune.py [MODEL]`."""

import sys
import tempfile

import torch

from twinpass import LLM, SamplingParams, load_model, lora

name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
prompt, answer = "The password is", " plum"

with LLM(name, max_model_len=64) as llm, tempfile.TemporaryDirectory() as adapter:
    ids = torch.tensor([llm.tokenizer.encode(prompt + answer)])
    model = lora.add(load_model(name), rank=8, alpha=16).train()
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3)
    for step in range(100):
        loss = model(ids, labels=ids).loss
        print(f"step {step}: loss {loss.item():.2f}")
        if loss < 0.1:
            break
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    lora.save(model, adapter)

    outputs = llm.generate([prompt] * 2, SamplingParams(temperature=0, max_tokens=5), lora=[None, adapter])
    for kind, output in zip(("base", "adapted"), outputs, strict=True):
        print(f"{kind}: {prompt}{output.outputs[0].text}")

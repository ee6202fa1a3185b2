"""Plant a 1% error in one projection and let `align` find it: `python examples/find_a_bug.py [MODEL [PLOT]]`."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from twinpass import load_model, parity

model_name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = load_model(model_name, dtype="float32")
reference = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)

layers = model.model.layers
middle_layer = layers[len(layers) // 2]
middle_layer.mlp.up_proj.register_forward_hook(lambda module, inputs, output: 1.01 * output)

tokenizer = AutoTokenizer.from_pretrained(model_name)
input_ids = tokenizer("The capital of France is Paris.", return_tensors="pt").input_ids
report = parity.align(model, reference, input_ids)
print(report.table(most=5))
if len(sys.argv) > 2:
    report.save(sys.argv[2])

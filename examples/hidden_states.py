"""Compare prompts by the hidden state of their last token: `python examples/hidden_states.py [MODEL]`."""

import sys

import torch

from twinpass import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompts = ["The cat sat on the mat.", "A kitten lay on the rug.", "Interest rates rose again."]

with LLM(model) as llm:
    middle_layer = llm.model.config.num_hidden_layers // 2
    outputs = llm.generate(prompts, SamplingParams(max_tokens=1, hidden_states=[middle_layer]))

# A layer's hidden states are [tokens, hidden_size], so these are [prompts, hidden_size].
embeddings = torch.stack([output.outputs[0].hidden_states[middle_layer][-1] for output in outputs]).float()
similarities_to_first = torch.cosine_similarity(embeddings[:1], embeddings)
for prompt, similarity in zip(prompts, similarities_to_first, strict=True):
    print(f"{similarity:.2f} {prompt}")

"""Stream one answer, then sample several: `python examples/chat.py [MODEL]`."""

import sys

from twinpass import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
messages = [{"role": "user", "content": "Name a planet."}]

with LLM(model) as llm:
    for new_text in llm.stream(messages, SamplingParams(temperature=0, max_tokens=40)):
        print(new_text, end="", flush=True)
    print()

    # logprobs=0 asks for the logprob of each sampled token, and for no alternatives.
    params = SamplingParams(temperature=0.8, top_p=0.9, n=3, seed=0, max_tokens=40, logprobs=0)
    (output,) = llm.chat(messages, params)
    for sample in output.outputs:
        print(f"log-probability {sum(sample.token_logprobs or []):.1f}: {sample.text!r}")

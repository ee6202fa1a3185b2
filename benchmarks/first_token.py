"""Print the seconds from `LLM(folder)` to its first token. The start-up benchmark runs this in a new process."""

import sys
import time

from twinpass import LLM, SamplingParams

start = time.perf_counter()
LLM(sys.argv[1]).generate("Hello, world", SamplingParams(max_tokens=1), use_tqdm=False)
print(time.perf_counter() - start)

"""An OpenAI-compatible server. HTTP has a process of its own, so it never waits for the engine or for its GIL.

`host`, `loop`, `answers` and `tokens` run beside the engine. `front` and all that it imports need no torch.
"""

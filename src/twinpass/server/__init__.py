"""An OpenAI-compatible server in two processes, so that HTTP never waits for the engine or for its GIL.

- `host` starts both processes and ends them.
- `http_process/` checks each HTTP request, sends it on as a `Job`, and writes the response. It imports no torch.
- `engine_process/` turns jobs into the engine's requests, runs the steps, and reports what each step has added.
- `messages` defines all that passes between the two.
- `client` is for a trainer's process, which sends the server new weights.
"""

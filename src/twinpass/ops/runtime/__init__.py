"""What every op rests on and none of them is.

- `backend`: the choice between kernel and twin, and the checks of arguments.
- `launch`, `replay`: launching kernels with little work on the host. Only `launch` needs Triton.
- `capture`: recording launches as a CUDA graph.
- `private`: every private call into torch or Triton, and the checks that they still work.
- `packing`: tables for sequences that are packed end to end.
- `cases`, `choice`: what an op shows to `parity`.
"""

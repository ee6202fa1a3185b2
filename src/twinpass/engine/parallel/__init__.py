"""Tensor parallelism. The caller's process is rank 0: it schedules and samples, and tells the others what to run."""

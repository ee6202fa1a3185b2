"""Tensor parallelism: one model divided over several processes, each with a slice of every large weight.

The caller's process is rank 0, the driver. It schedules and samples, and sends each step's inputs to the other ranks,
the workers, which hold no requests.
"""

"""A KV cache in host memory, which streams through a few buffers on the device."""

"""A KV cache in host memory, which streams through a few buffers on the device.

Offload changes where pages are, and not who has them: the scheduler hands out host pages. `groups` stores them,
`transfers` divides those that a step reads into bufferfuls, `ring` copies each in ahead of attention and out behind
it, and `sequences` and `moba` attend to one bufferful after another. `support` refuses other kinds of attention.
"""

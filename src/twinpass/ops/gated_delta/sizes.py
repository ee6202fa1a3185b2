"""Launch sizes of the gated delta rule's kernels."""

CHUNK = 32  # tokens in a step of the scan. A slot keeps the inputs of up to one chunk, so it decides a slot's size too.
MAX_HEAD_SIZE = 256


def block_length(itemsize: int) -> int:
    """Return the tokens between the states that are saved for the backward pass.

    Blocks are short in fp32, whose products run on the CUDA cores.
    """
    return 2 * CHUNK if itemsize <= 2 else CHUNK

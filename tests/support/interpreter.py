"""Triton's interpreter without the work that changes no result and takes most of its time."""

from dataclasses import replace
from functools import cache

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def hurry():
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        """Triton patches its language anew at every call of a helper. Once for each launch is enough."""
        languages = tuple(any(value is module for value in function.__globals__.values()) for module in (tl, tl.core))
        if languages not in patched:
            patched.add(languages)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    numpy_dtype = cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda own: np.dtype(np.uint64) if own.scalar.is_ptr() else numpy_dtype(own.scalar)
    builder = interpreter.interpreter_builder
    assert not builder.options.debug  # so it tests every integer operation for overflow, and discards the answer
    builder.options = replace(builder.options, sanitize_overflow=False)


def dot_in_order(builder, a, b, total, *_):
    """Like a tensor core, and unlike numpy, it adds 16 terms at a time whatever the shapes."""
    result = total.data
    for at in range(0, a.data.shape[-1], 16):
        left, right = a.data[..., at : at + 16], b.data[..., at : at + 16, :]
        result = (result + left.astype(np.float64) @ right.astype(np.float64)).astype(total.data.dtype)
    return interpreter.TensorHandle(result, total.dtype.scalar)

"""Changes to Triton's interpreter, for tests that run kernels on the CPU."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double().numpy()


def hurry():
    """Take out of the interpreter the work that changes no result and takes most of its time."""
    _patch_language_once_a_launch()
    _cache_numpy_dtypes()
    _skip_overflow_checks()
    _widen_fp8_by_table()


def _patch_language_once_a_launch():
    """Triton patches its language anew at every call of a helper function. Once for each launch is enough."""
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    already_patched = set()

    def patch_once(function):
        # Triton patches those of the two modules that the function's file has imported.
        imported = tuple(any(value is module for value in function.__globals__.values()) for module in (tl, tl.core))
        if imported not in already_patched:
            already_patched.add(imported)
            return patch_language(function)

    def launch_afresh(*args, **kwargs):
        already_patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _cache_numpy_dtypes():
    """Triton builds its whole table of dtypes anew for every look-up."""
    cached_lookup = cache(interpreter._get_np_dtype)

    def numpy_dtype(triton_type):
        return np.dtype(np.uint64) if triton_type.scalar.is_ptr() else cached_lookup(triton_type.scalar)

    interpreter._get_np_dtype = numpy_dtype


def _skip_overflow_checks():
    """Outside debug mode, Triton tests every integer operation for overflow and then discards the answer."""
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = replace(builder.options, sanitize_overflow=False)


def _widen_fp8_by_table():
    """Triton widens FP8 bit by bit, and takes its NaN for 480."""
    convert_float = interpreter._convert_float

    def convert(values, source, target, rounding_mode):
        if source == tl.float8e4nv and target in (tl.float16, tl.float32):
            return _FP8_VALUES[values.view(np.uint8)].astype(f"float{target.primitive_bitwidth}")
        return convert_float(values, source, target, rounding_mode)

    interpreter._convert_float = convert


def dot_in_order(builder, a, b, total, *_):
    """Stand in for the interpreter's dot. Like a tensor core, and unlike numpy, add 16 terms at a time at any shape."""
    result = total.data
    a_values, b_values = _values(a), _values(b)
    for first in range(0, a.data.shape[-1], 16):
        terms = a_values[..., first : first + 16] @ b_values[..., first : first + 16, :]
        result = (result + terms).astype(total.data.dtype)
    return interpreter.TensorHandle(result, total.dtype.scalar)


def _values(tensor):
    """Return a tensor's elements in float64. The interpreter holds FP8 as bytes."""
    return _FP8_VALUES[tensor.data] if tensor.dtype.scalar == tl.float8e4nv else tensor.data.astype(np.float64)

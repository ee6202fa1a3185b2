"""Compile every kernel for an H100 on a machine without one, and print a JSON report.

Each op's `cases.py` calls its real launchers on meta tensors of real shapes, where any wait for the device raises. Run
this without the interpreter. Its arguments may name ops, and another compute capability.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import pairwise

import triton
from triton.backends.compiler import GPUTarget

from tests.support.sass import overwritten_operands
from twinpass.ops.runtime.cases import case_modules
from twinpass.ops.runtime.launch import compile_only


class Hopper:
    def __init__(self, arch=90):
        self.arch = arch

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


def arrives_together(ptx):
    """Return whether a barrier lies between each arrival at an mbarrier and the last wait or read before it.

    One thread arrives for its whole warpgroup, so without that barrier the other warps might still be reading.
    """
    arrival = r"\smbarrier\.arrive\.(?!expect_tx)"  # A producer that announces its copies hands nothing back.
    events = re.findall(rf"bar\.sync|wgmma\.wait_group|ldmatrix|ld\.shared|mbarrier\.try_wait|{arrival}", ptx)
    return all(before == "bar.sync" for before, event in pairwise(events) if "arrive" in event)


def keeps_its_barriers(ttgir):
    """Return whether the warpgroups use every mbarrier, so that Triton gives its memory to no other buffer.

    The chip would write such a barrier over that buffer when it switches between processes.
    """
    barriers = re.findall(r"(%\w+) = ttg\.local_alloc .*xi64,", ttgir)
    captures = re.findall(r"ttg\.warp_specialize\((.*?)\)", ttgir)
    if not captures:  # Triton's own pipelines invalidate their barriers
        return True
    return set(barriers) <= set(captures[0].split(", "))


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        # Disassembling is slow, so only the kernels that give a product its left operand in registers are read.
        has_register_operands = re.search(r"wgmma\.mma_async[^;]*\},\s*\{", kernel.asm["ptx"])
        sass_command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        sass = subprocess.check_output(sass_command, text=True) if has_register_operands else ""
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    constants = {kernel.src.fn.arg_names[path[0]]: value for path, value in kernel.src.constants.items()}
    return {
        "name": kernel.name,
        "dtype": next(iter(kernel.src.signature.values())),
        "constants": constants,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "stack": stack,
        "fp_fusion": kernel.metadata.enable_fp_fusion,
        "waits": "griddepcontrol.wait" in kernel.asm["ptx"],
        "arrives_together": arrives_together(kernel.asm["ptx"]),
        "keeps_its_barriers": keeps_its_barriers(kernel.asm["ttgir"]),
        "overwritten_operands": overwritten_operands(sass) if sass else None,
        "tensor_cores": "mma" in kernel.asm["ptx"],
    }


def main():
    capability = [int(argument) for argument in sys.argv[1:] if argument.isdigit()]
    ops = case_modules([argument for argument in sys.argv[1:] if not argument.isdigit()])
    triton.runtime.driver.set_active(Hopper(*capability))
    with compile_only() as kernels:
        for cases in ops:
            cases.launch_at_real_shapes()
    with compile_only() as at_other_lengths:
        for cases in ops:
            if hasattr(cases, "launch_at_other_lengths"):
                cases.launch_at_other_lengths()
    recompiled = {id(kernel) for kernel in at_other_lengths} - {id(kernel) for kernel in kernels}
    print(json.dumps({"kernels": [describe(kernel) for kernel in kernels], "recompiled": len(recompiled)}))


if __name__ == "__main__":
    main()

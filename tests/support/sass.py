"""Reading a compiled kernel's machine code (SASS) for a race that neither Triton nor ptxas rules out."""

import re

PRODUCT = re.compile(r"[HQI]GMMA")
# The opcodes whose result follows a predicate. Others that begin with a predicate write no register.
AFTER_PREDICATE = ("SHFL", "LOP3", "ATOM")


def instructions(sass):
    """Return `cuobjdump -sass`'s instructions as (address, opcode, operands), without their guards."""
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?(\S+)\s*(.*?)\s*;", sass)
    return [(int(address, 16), opcode, operands.split(", ")) for address, opcode, operands in found]


def registers(operand, count):
    """Return the numbers of `count` registers from this operand on, or none if it is no register."""
    match = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return set(range(int(match[1]), int(match[1]) + count)) if match else set()


def written_registers(opcode, operands):
    parts = opcode.split(".")
    count = 1
    if "128" in parts or (parts[0] == "LDSM" and parts[-1] == "4"):
        count = 4
    elif {"64", "WIDE", "CS2R"} & set(parts) or (parts[0] == "LDSM" and parts[-1] == "2"):
        count = 2
    follows_predicate = opcode.startswith(AFTER_PREDICATE) and operands[0].startswith("P")
    return registers(operands[follows_predicate], count)


def overwritten_operands(sass):
    """Return the addresses of the instructions that write a register which an unfinished product still has to read.

    Hopper's products run in the background, and may take their left operand from four registers. ptxas keeps those
    until the wait for the product, but not if that wait comes in a loop's next step. So each loop is read twice.
    """
    code = instructions(sass)
    assert any(PRODUCT.match(opcode) for _, opcode, _ in code), "no product was read, so nothing would be checked"
    index_of = {address: index for index, (address, _, _) in enumerate(code)}
    committed = []  # for each group of products that may still run, its operands' registers
    uncommitted = set()
    repeated_loops = set()
    writers = set()
    index = 0
    while index < len(code):
        address, opcode, operands = code[index]
        index += 1
        if PRODUCT.match(opcode):
            uncommitted |= registers(operands[1], 4)
            if operands[-1] == "gsb0":
                committed.append(uncommitted)
                uncommitted = set()
        elif opcode == "WARPGROUP.DEPBAR.LE":
            may_remain = int(operands[1], 16)
            committed = committed[-may_remain:] if may_remain else []
        elif opcode.startswith("BRA") and int(operands[-1], 16) < address and address not in repeated_loops:
            repeated_loops.add(address)
            if any(PRODUCT.match(step[1]) for step in code[index_of[int(operands[-1], 16)] : index]):
                index = index_of[int(operands[-1], 16)]
        elif written_registers(opcode, operands) & uncommitted.union(*committed):
            writers.add(address)
    return sorted(writers)

"""Reads the machine code of a built library, and follows its control flow."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?([\w.]+) ?(.*?)\s*;")
_JUMP_TABLE = re.compile(r"Offset of Indirect Branch: (\w+).*\s+Targets:((?:\s+0x\w+)+)")


class Instruction(NamedTuple):
    address: int
    conditional: bool
    opcode: str
    operands: list[str]


def parse(listing):
    """Returns {(architecture, kernel): instructions}."""
    kernels = {}
    for line in listing.splitlines():
        if match := _INSTRUCTION.match(line):
            address, guard, opcode, operands = match.groups()
            operands = operands.replace(".reuse", "").split(", ")
            next(reversed(kernels.values())).append(
                Instruction(int(address, 16), guard is not None, opcode, operands)
            )
        elif "code for sm_" in line:
            architecture = line.split()[-1]
        elif "Function : " in line:
            kernels[architecture, line.split()[-1]] = []
    return kernels


def extract(library, folder):
    """Returns one file of machine code for each source file and architecture."""
    command = ["cuobjdump", "--extract-elf", "all", str(library)]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    return sorted(Path(folder).iterdir())


def _dump(what, path):
    command = ["cuobjdump", f"--dump-{what}", str(path)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _jump_tables(path):
    """Returns {kernel: {address of an indirect branch: its targets}}."""
    sections = re.split(r"^\.nv\.info\.(\S+)$", _dump("elf", path), flags=re.MULTILINE)
    return {
        kernel: {int(at, 16): targets.split() for at, targets in _JUMP_TABLE.findall(section)}
        for kernel, section in zip(sections[1::2], sections[2::2], strict=True)
    }


def disassemble(path):
    """As `parse`. The operands of an indirect branch become its possible targets."""
    kernels, tables = parse(_dump("sass", path)), None
    for (_, kernel), code in kernels.items():
        for instruction in code:
            if instruction.opcode.startswith("BRX"):
                tables = tables or _jump_tables(path)
                instruction.operands[:] = tables[kernel][instruction.address]
    return kernels


def main_loops(code):
    """The innermost loops that use the tensor cores."""
    loops = [
        (target, instruction.address)
        for instruction in code
        if instruction.opcode.startswith("BRA")
        and (target := int(instruction.operands[-1], 16)) < instruction.address
    ]
    tensor = [each.address for each in code if each.opcode.startswith(("HMMA", "HGMMA"))]
    around = ([loop for loop in loops if loop[0] <= address <= loop[1]] for address in tensor)
    innermost = {min(found, key=lambda loop: loop[1] - loop[0]) for found in around if found}
    return [[each for each in code if first <= each.address <= last] for first, last in innermost]


def reachable_states(code, start, step):
    """Yields each instruction with every state that can precede it.

    `step(instruction, state)` returns the state that follows, or None to end that path.
    """
    position = {instruction.address: i for i, instruction in enumerate(code)}
    pending, seen = [(0, start)], set()
    while pending:
        i, state = pending.pop()
        if (i, state) in seen or state is None:
            continue
        seen.add((i, state))
        instruction = code[i]
        yield instruction, state
        after = step(instruction, state)
        kind = instruction.opcode.split(".")[0]
        assert kind != "JMX", "an indirect jump hides the control flow"
        if kind in ("BRX", "BRXU"):
            pending += [(position[int(target, 16)], after) for target in instruction.operands]
        if kind in ("BRA", "CALL"):
            pending.append((position[int(instruction.operands[-1], 16)], after))
        if instruction.conditional:
            pending.append((i + 1, state))
        may_not_jump = kind == "BRA" and len(instruction.operands) > 1
        if kind not in ("BRA", "BRX", "BRXU", "EXIT", "RET") or may_not_jump:
            pending.append((i + 1, after))


def registers_written(instruction):
    """The first operand's registers, counted generously from the opcode's widths."""
    target = next((o for o in instruction.operands if not re.fullmatch(r"!?U?P\w+", o)), "")
    if not re.fullmatch(r"R\d+", target) or instruction.opcode.startswith(("R2UR", "BAR")):
        return set()
    if instruction.operands[0] != target and instruction.opcode.startswith(("ISETP", "FSETP")):
        return set()
    parts = instruction.opcode.split(".")
    wide = {"64", "WIDE"} & set(parts) or parts == ["CS2R"]
    count = 4 if "128" in parts or parts[0] == "LDSM" else 2 if wide else 1
    return set(range(int(target[1:]), int(target[1:]) + count))

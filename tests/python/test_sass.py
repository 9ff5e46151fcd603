"""Races and spills that ptxas can bring into the kernels, looked for in its machine code."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import sass
import thinmm._core

STORES = ("STG", "ATOMG", "REDG", "RED.")


def opcodes_before_the_wait(code):
    def step(instruction, state):
        return None if instruction.opcode == "ACQBULK" else state  # griddepcontrol.wait

    return {instruction.opcode for instruction, _ in sass.reachable_states(code, 0, step)}


def overwritten_fragments(code):
    """Finds writes to the registers from which an unfinished wgmma reads its weights."""

    # The state: registers of the open group, of the last committed one, and of all earlier ones.
    def step(instruction, state):
        opened, last, earlier = state
        if instruction.opcode.startswith("HGMMA"):
            if instruction.operands[1].startswith("R"):
                first = int(instruction.operands[1][1:])
                opened |= frozenset(range(first, first + 4))
            if instruction.operands[-1] == "gsb0":
                return frozenset(), opened, last | earlier
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            kept = last if instruction.operands[-1] == "0x1" else frozenset()
            return opened, kept, frozenset()
        return opened, last, earlier

    return [
        instruction
        for instruction, state in sass.reachable_states(code, (frozenset(),) * 3, step)
        if sass.registers_written(instruction) & frozenset.union(*state)
    ]


def releases_ahead_of_its_loads(loop):
    """Whether the loop hands a stage back before it has used its last load from there.

    Loads from shared memory come back in order, but an arrival at a barrier does not wait for them.
    """
    pending = set()
    for instruction in loop:
        if instruction.opcode.startswith(("SYNCS.ARRIVE", "ATOMS.ARRIVE")) and pending:
            return True
        if instruction.opcode.startswith("LDSM"):
            pending = sass.registers_written(instruction)
        elif any(f"R{register}" in instruction.operands[1:] for register in pending):
            pending = set()
    return False


class Kernel(NamedTuple):
    """What the tests ask of a kernel. All of the code would fill gigabytes."""

    name: str
    architecture: str
    opcodes: set
    before_the_wait: set
    in_main_loops: set
    overwritten: list
    releases_early: bool
    has_odd_descriptor: bool
    fences_copies: bool


def has_odd_descriptor(code):
    """A descriptor is a pair of registers, so an odd one makes the instruction illegal."""
    copies = (each.operands for each in code if each.opcode.startswith("LDGSTS"))
    return any(re.search(r"desc\[UR\d*[13579]\]", operands[1]) for operands in copies)


def fences_copies(code):
    """Whether a fence for wgmma follows a barrier, rather than the thread's own stores."""
    found = starting((each.opcode for each in code), "SYNCS", "STS", "MEMBAR", "FENCE")
    return "TRYWAIT MEMBAR.ALL.CTA FENCE.VIEW.ASYNC" in " ".join(found)


def study(path):
    return [
        Kernel(
            name,
            architecture,
            {instruction.opcode for instruction in code},
            opcodes_before_the_wait(code) if has(code, "ACQBULK") else set(),
            {instruction.opcode for loop in sass.main_loops(code) for instruction in loop},
            overwritten_fragments(code) if has(code, "HGMMA") else [],
            any(map(releases_ahead_of_its_loads, sass.main_loops(code))),
            has_odd_descriptor(code),
            fences_copies(code),
        )
        for (architecture, name), code in sass.disassemble(path).items()
    ]


def has(code, prefix):
    return any(instruction.opcode.startswith(prefix) for instruction in code)


def code_of(lines):
    listing = "".join(f"  /*{16 * i:04x}*/ {line} ;\n" for i, line in enumerate(lines))
    (code,) = sass.parse(f"code for sm_90a\nFunction : kernel\n{listing}").values()
    return code


def starting(opcodes, *prefixes):
    return [opcode for opcode in opcodes if opcode.startswith(prefixes)]


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """Every kernel, for every architecture that was built."""
    library = Path(thinmm._core.__file__)
    if b"ring_mma_kernel" not in library.read_bytes():
        pytest.skip("built without CUDA")
    if not shutil.which("cuobjdump"):
        pytest.skip("needs cuobjdump")
    with ThreadPoolExecutor(3) as pool:
        files = pool.map(study, sass.extract(library, tmp_path_factory.mktemp("machine_code")))
        return [kernel for file in files for kernel in file]


@pytest.fixture(scope="module")
def dependent(kernels):
    """Those that may start while the kernel before them runs."""
    found = [kernel for kernel in kernels if "ACQBULK" in kernel.opcodes]
    assert any("ring_mma_kernel" in kernel.name for kernel in found)
    return found


def test_every_multiplication_waits_wherever_it_can_start_early(kernels):
    for kernel in kernels:
        if "mma_kernel" in kernel.name and not re.fullmatch(r"sm_8\d", kernel.architecture):
            assert "ACQBULK" in kernel.opcodes, kernel[:2]


def test_no_load_takes_the_path_that_ignores_the_wait(dependent):
    for kernel in dependent:
        assert not [o for o in starting(kernel.opcodes, "LDG") if "CONSTANT" in o], kernel[:2]


def test_nothing_is_stored_before_the_wait(dependent):
    for kernel in dependent:
        assert starting(kernel.opcodes, "STG", "ST."), kernel[:2]
        assert not starting(kernel.before_the_wait, *STORES), kernel[:2]


def test_no_bias_or_residual_is_loaded_before_the_wait(dependent):
    """Some instances do load early: packed tables and scales, and a static strided weight."""
    plain_or_tiled = [
        k for k in dependent if re.search("mma_kernel.*tmm_encoding[01]E(?!.*Lb1E)", k.name)
    ]
    assert plain_or_tiled
    for kernel in plain_or_tiled:
        assert not starting(kernel.before_the_wait, "LDG."), kernel[:2]


def test_fragments_stay_put_until_their_wgmma_has_ended(kernels):
    assert not [kernel[:2] for kernel in kernels if kernel.overwritten]


def test_listed_rows_are_fenced_before_wgmma_reads_them(kernels):
    for kernel in kernels:
        if "wgmma_kernel" in kernel.name:
            assert kernel.fences_copies == bool(starting(kernel.opcodes, "LDGSTS")), kernel[:2]


def test_no_stage_is_handed_back_while_it_is_being_read(kernels):
    assert not [kernel[:2] for kernel in kernels if kernel.releases_early]


@pytest.mark.parametrize(("order", "is_found"), [((0, 1, 2), True), ((0, 2, 1), False)])
def test_the_search_finds_an_early_release(order, is_found):
    lines = [
        "LDSM.16.M88.4 R24, [R47+0x400]",
        "SYNCS.ARRIVE.TRANS64.A1T0 RZ, [UR8+0x8], RZ",
        "HMMA.16816.F32.BF16 R12, R16, R26, R12",
    ]
    assert releases_ahead_of_its_loads(code_of([lines[i] for i in order])) == is_found


def test_no_copy_has_an_odd_descriptor(kernels):
    assert not [kernel[:2] for kernel in kernels if kernel.has_odd_descriptor]


@pytest.mark.parametrize(
    ("operands", "is_found"), [("+UR0], desc[UR1", True), ("], desc[UR14", False)]
)
def test_the_search_finds_an_odd_descriptor(operands, is_found):
    """What ptxas 13.0 makes of a copy with a cache policy and a uniform part in its address."""
    line = f"@P5 LDGSTS.E.BYPASS.LTC128B.128 [R45{operands}][R6.64]"
    assert has_odd_descriptor(code_of([line])) == is_found


def test_no_multiplication_spills_in_its_main_loop(kernels):
    assert all(k.in_main_loops for k in kernels if re.search("(mma|experts)_kernel", k.name))
    assert not [kernel[:2] for kernel in kernels if starting(kernel.in_main_loops, "LDL", "STL")]


@pytest.mark.parametrize(("register", "is_found"), [("R90", True), ("R104", False)])
def test_the_search_finds_a_reuse_after_a_loop(register, is_found):
    """What ptxas 13.0 made of a loop unrolled twice with a third step after it."""
    lines = [
        "HGMMA.64x8x16.F32.BF16 R24, R104, gdesc[UR8], R24, gsb0",
        "WARPGROUP.DEPBAR.LE gsb0, 0x1",
        "HGMMA.64x8x16.F32.BF16 R24, R88, gdesc[UR8], R24, gsb0",
        "WARPGROUP.DEPBAR.LE gsb0, 0x1",
        "@P0 BRA 0x0",
        f"PRMT {register}, R2, 0x5140, R3",
        "EXIT",
    ]
    assert bool(overwritten_fragments(code_of(lines))) == is_found

"""What nvcc made of the kernels."""

import re

import pytest

from safeops import _C
from safeops._loading.installation import KERNELS
from tests.kernels.machine_code import HOT_LOOPS, cuobjdump, find_kernels

ARCHITECTURES = [name.removesuffix("+PTX").replace(".", "") for name in _C.CUDA_ARCHITECTURES.split()]
pytestmark = pytest.mark.parametrize("architecture", ARCHITECTURES)


def kernels(architecture, pattern):
    """The instructions of each kernel whose mangled name matches."""
    return [kernel.names for kernel in find_kernels(architecture, KERNELS, pattern)]


def test_nothing_can_end_the_context(architecture):
    assert not any(name.startswith("BPT") for kernel in kernels(architecture, "") for name in kernel)
    symbols = cuobjdump("-elf", architecture, KERNELS)
    assert "gather_kernel" in symbols
    assert "__assertfail" not in symbols


def test_no_spills(architecture):
    usage = re.findall(
        r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", cuobjdump("-res-usage", architecture, KERNELS)
    )
    assert len(usage) == len(kernels(architecture, ""))
    assert [name for name, stack, local in usage if int(stack) or int(local)] == []


@pytest.mark.parametrize("name", ["gather_kernel", "narrow_gather_kernel", "assign_kernel"])
def test_moves_issue_four_wide_loads_before_a_wide_store(name, architecture):
    (kernel,) = kernels(architecture, rf"\d{name}.*Bits")
    accesses = [name for name in kernel if name.startswith(("LDG", "STG"))]
    first = next(place for place, name in enumerate(accesses) if ".128" in name)
    assert [(name[:3], ".128" in name) for name in accesses[first : first + 8]] == [("LDG", True)] * 4 + [
        ("STG", True)
    ] * 4


@pytest.mark.parametrize("name", ["atomic_add_kernel", "reduce_level_kernel", "sum_runs_kernel"])
def test_sums_load_16_bytes(name, architecture):
    for kernel in kernels(architecture, rf"{name}I(fLi4|.*(Half|BFloat16)ELi8)E"):
        assert sum(name.startswith("LDG") and ".128" in name for name in kernel) >= 4


def test_float_atomics_do_not_wait(architecture):
    (kernel,) = kernels(architecture, "atomic_add_kernelIfLi4E")
    wanted = r"REDG?\.E\.ADD\.F32x4" if int(architecture) >= 90 else r"REDG?\.E\.ADD\.F32"
    assert any(re.match(wanted, name) for name in kernel)


@pytest.mark.parametrize(("dtype", "since"), [("Half", 70), ("BFloat16", 90)])
@pytest.mark.parametrize("count", [1, 2])
def test_16_bit_atomics_do_not_wait(dtype, since, count, architecture):
    (kernel,) = kernels(architecture, f"atomic_add_kernel.*{dtype}ELi{count}E")
    reductions = sum(bool(re.match(r"REDG?\.E\.ADD\.B?F16x2", name)) for name in kernel)
    assert reductions >= 4 or int(architecture) < since


def test_a_gather_of_low_rank_takes_a_fraction_of_the_instructions(architecture):
    def measure(title):
        loop = HOT_LOOPS[f"Gather by element, float32, {title}"]
        (kernel,) = find_kernels(architecture, KERNELS, loop.kernel)
        return kernel.hot_loop(loop.work)[0], kernel.registers

    (size, registers), (general_size, _) = measure("rank 1 or 2"), measure("any rank")
    assert size < general_size / 2
    assert registers <= 64


@pytest.mark.parametrize("name", ["reduce_level_kernel.*CombiningE0E", "sum_runs_kernel"])
def test_ordered_sums_hold_no_code_for_another_action(name, architecture):
    def compares(kernel):
        return any(name.startswith(("FSETP", "FMNMX", "DSETP")) for name in kernel)

    assert not any(map(compares, kernels(architecture, f"(?=.*_kernelI[fd]Li).*{name}")))
    assert all(map(compares, kernels(architecture, "reduce_level_kernelI[fd]Li.*CombiningE2E")))


def longest_run_of_loads(kernel, size):
    """Of loads of this size, with no store, atomic, barrier or other load between them."""
    accesses = [name for name in kernel if name.startswith(("LDG", "STG", "ATOM", "RED", "BAR"))]
    marks = "".join("L" if name.startswith("LDG") and size in name else " " for name in accesses)
    return max(map(len, marks.split()), default=0)


def test_unaligned_rows_load_sixteen_pieces_at_once_and_store_whole_vectors(architecture):
    (kernel,) = kernels(architecture, "unaligned_gather_kernelItE")
    assert longest_run_of_loads(kernel, ".U16") >= 16
    assert sum(name.startswith("STG") and ".128" in name for name in kernel) == 2


def test_bags_keep_four_wide_loads_in_flight(architecture):
    for kernel in kernels(architecture, r"bag_kernelI(fLi4|.*(Half|BFloat16)ELi8)E"):
        accesses = [name for name in kernel if name.startswith(("STG", "SHFL")) or ".128" in name]
        assert [name[:3] for name in accesses[:5]] == ["LDG"] * 4 + ["SHF"]


def test_sorted_sums_load_their_destinations_with_their_terms(architecture):
    (kernel,) = kernels(architecture, HOT_LOOPS["Sorted sum, float32"].kernel)
    assert longest_run_of_loads(kernel, ".128") >= 8


def test_extremes_read_past_the_cache_before_they_swap(architecture):
    (kernel,) = kernels(architecture, "atomic_swap_kernelIfLi2E")
    before = kernel[: next(place for place, name in enumerate(kernel) if ".CAS.64" in name)]
    assert sum(name.startswith("LD") and ".64.STRONG" in name for name in before) >= 4

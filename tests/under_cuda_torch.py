"""Run by test_install.py with a CUDA build of torch, which needs no GPU for any of this."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import safeops
from safeops import _C
from tests.cases import CASES

assert torch.version.cuda
assert _C.finds_current_stream()
assert not torch.cuda.is_initialized()

names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("safeops::")]
assert {"safeops::gather.checked", "safeops::scatter", "safeops::embedding"} <= set(names)
for name in names:
    key = "CompositeImplicitAutograd" if ".checked" in name else "CompositeExplicitAutograd"
    assert torch._C._dispatch_has_kernel_for_dispatch_key(name, key), name


def outcome(function, *args):
    try:
        result = function(*args)
    except RuntimeError as error:
        return str(error)
    return result.shape, result.dtype, result.device


for case in CASES:
    real = case.inputs("cpu")
    expected = case.stock(*real)
    torch.testing.assert_close(case.call(safeops, *real), expected)
    with FakeTensorMode():
        index, *values = (torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda") for tensor in real)
        assert outcome(case.call, safeops, index, *values) == (expected.shape, expected.dtype, index.device), case.name
        cpu_index = torch.empty(index.shape, dtype=index.dtype)
        mixed = outcome(case.call, safeops, cpu_index, *values)
        if case.op == "index_put":  # the one op whose indices may stay on the CPU
            assert mixed == (expected.shape, expected.dtype, index.device)
        else:
            assert "same device" in mixed or "different devices" in mixed, case.name

with FakeTensorMode():
    half, index, single = (
        torch.empty(3, dtype=dtype, device="cuda") for dtype in (torch.half, torch.long, torch.float)
    )
    torch.set_autocast_enabled("cuda", True)
    assert safeops.scatter_add(half, 0, index, single).dtype == torch.scatter_add(half, 0, index, single).dtype
print("all held")

"""Code that was written for torch-scatter, on safeops.torch_scatter."""

import inspect
import pickle
import sys

import pytest
import torch

from safeops import torch_scatter as ours
from safeops.torch_scatter import scatter_max
from tests.support import assert_equal, run_script

FUNCTIONS = [name for name in ours.__all__ if name != "install"]


@pytest.fixture
def without_torch_scatter(monkeypatch):
    """Whatever a test installs under that name is gone afterwards."""

    def modules():
        return [name for name in sys.modules if name.partition(".")[0] in ("torch_scatter", "torch_geometric")]

    for name in modules():
        monkeypatch.delitem(sys.modules, name)
    yield
    for name in modules():
        del sys.modules[name]


@pytest.mark.usefixtures("without_torch_scatter")
def test_every_way_to_import_it():
    ours.install()
    ours.install()
    import torch_scatter
    import torch_scatter.composite
    from torch_scatter.composite import scatter_softmax
    from torch_scatter.composite.logsumexp import scatter_logsumexp
    from torch_scatter.scatter import scatter_add
    from torch_scatter.segment_csr import gather_csr
    from torch_scatter.utils import broadcast

    assert sorted(torch_scatter.__all__) == FUNCTIONS
    assert torch_scatter.__version__.startswith("2.1.2")
    assert (torch_scatter.scatter, torch_scatter.segment_csr) == (ours.scatter, ours.segment_csr)
    assert (torch_scatter.composite.scatter_std, scatter_softmax) == (ours.scatter_std, ours.scatter_softmax)
    assert (scatter_logsumexp, scatter_add, gather_csr) == (ours.scatter_logsumexp, ours.scatter_add, ours.gather_csr)
    assert broadcast(torch.tensor([0, 1]), torch.ones(3, 2, 1), -2).tolist() == [[[0], [1]]] * 3
    with pytest.raises(ModuleNotFoundError):
        import torch_scatter.nothing


@pytest.mark.usefixtures("without_torch_scatter")
def test_a_call_that_comes_too_late():
    sys.modules["torch_scatter"] = sys.modules["torch_geometric"] = inspect
    with pytest.raises(RuntimeError, match="torch_scatter has been imported already"):
        ours.install()
    del sys.modules["torch_scatter"]
    with pytest.warns(UserWarning, match="before importing it"):
        ours.install()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_torchscript(name):
    function = getattr(ours, name)
    scripted = torch.jit.script(function)
    parameters = list(inspect.signature(function).parameters.values())[:-2]
    assert [(argument.name, argument.default_value) for argument in scripted.schema.arguments[2:]] == [
        (parameter.name, parameter.default) for parameter in parameters[2:]
    ]
    src, index = torch.randn(4), torch.tensor([0, 1, 1, 3, 4] if name.endswith("csr") else [0, 0, 1, 3])
    expected = function(src, index)
    assert_equal(scripted(src, index), expected)
    if "out" in inspect.signature(function).parameters:
        outs = torch.ones(2, 4).unbind()
        assert_equal(scripted(src, index, out=outs[0]), function(src, index, out=outs[1]))
        assert_equal(*outs)
    assert pickle.loads(pickle.dumps(function)) is function


class Pooling(torch.nn.Module):
    def forward(self, x, batch):
        return scatter_max(x, batch, dim=0)[0] + ours.scatter(x, batch, 0, dim_size=2, reduce="mean")


def test_a_scripted_module_keeps_its_checks():
    scripted, x = torch.jit.script(Pooling()), torch.tensor([[1.0], [3.0], [5.0]])
    assert scripted(x, torch.tensor([0, 0, 1])).tolist() == [[5], [10]]
    with pytest.raises(Exception, match=r"scatter_max: index\[2\] is -1"):
        scripted(x, torch.tensor([0, 1, -1]))


@pytest.mark.slow
def test_pyg_runs_on_it():
    done = run_script("""
        import torch, safeops.torch_scatter
        safeops.torch_scatter.install()
        import torch_geometric
        from torch_geometric.utils import segment
        assert torch_geometric.typing.WITH_TORCH_SCATTER
        assert segment(torch.tensor([1.0, 2, 3]), torch.tensor([0, 2, 3]), "max").tolist() == [2, 3]
        segment(torch.ones(3), torch.tensor([0, 2, 9]))
    """)
    assert "segment_csr: indptr[2] is 9, outside [0, 3]" in done.stderr

import inspect

import pytest
import torch

import safeops
from safeops import torch_scatter as ours
from tests import grouped
from tests.support import INF


def test_by_hand(device):
    src, index = torch.tensor([2.0, 5.0, -1.0, 5.0], device=device), torch.tensor([2, 2, 0, 2], device=device)
    assert ours.scatter(src, index).tolist() == [-1, 0, 12]
    assert ours.scatter(src, index, dim_size=4, reduce="mul").tolist() == [-1, 1, 50, 1]
    assert ours.scatter(src, index, reduce="min").tolist() == [-1, 0, 2]
    assert ours.scatter_mean(src.long() - 1, index).tolist() == [-2, 0, 3]
    values, places = ours.scatter_max(src.requires_grad_(), index)
    assert (values.tolist(), places.tolist()) == ([-1, 0, 5], [2, 4, 1])
    assert torch.autograd.grad(values.sum(), src)[0].tolist() == [0, 1, 1, 0]
    out = torch.tensor([3.0, 4.0, 1.0], device=device)
    values, places = ours.scatter_max(src.detach(), index, out=out)
    assert values is out
    assert (out.tolist(), places.tolist()) == ([3, 4, 5], [4, 4, 1])


def test_masked_scores(device):
    scores, index = torch.tensor([0, -INF, 0, -INF], device=device), torch.tensor([0, 0, 0, 1], device=device)
    assert ours.scatter_softmax(scores[:3], index[:3], finite="nan").tolist() == [0.5, 0, 0.5]
    assert ours.scatter_logsumexp(scores, index, finite="nan").exp().tolist() == pytest.approx([2, 1])


def test_negative_ids_with_an_inferred_size(device):
    with pytest.raises(safeops.OutOfBoundsError, match=r"scatter_sum: index\[1\] is -1, outside \[0, 3\)"):
        ours.scatter_sum(torch.ones(2, 4, device=device), torch.tensor([2, -1], device=device), dim=0)


def test_wrong_arguments():
    src, index = torch.ones(3, 2), torch.tensor([0, 1, 0])
    with pytest.raises(RuntimeError, match=r"index \[3\] does not broadcast to src \[3, 2\] along 1"):
        ours.scatter(src, index)
    with pytest.raises(RuntimeError, match="out must match src"):
        ours.scatter_max(src, index, 0, torch.ones(2, 3))
    with pytest.raises(ValueError, match="reduce must be"):
        ours.scatter(src, index, 0, reduce="median")
    with pytest.raises(ValueError, match="floating point"):
        ours.scatter_softmax(src.long(), index, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", grouped.NAMES)
def test_against_the_real_package(name, device):
    import torch_scatter

    mine, real = getattr(ours, name), getattr(torch_scatter, name)
    parameters = {key: value.default for key, value in inspect.signature(real).parameters.items()}
    assert [(key, value.default) for key, value in inspect.signature(mine).parameters.items()][:-2] == list(
        parameters.items()
    )

    layouts = [
        ((9,), (9,), -1),
        ((9, 3), (9,), 0),
        ((2, 9, 3), (9,), 1),
        ((2, 9, 3), (2, 9), -2),
        ((3, 9), (3, 9), 1),
        ((0, 3), (0,), 0),
    ]
    for shape, index_shape, dim in layouts:
        for size_from in ("index", "dim_size", "out")[not shape[0] : 2 + ("out" in parameters)]:
            for dtype in (torch.float64, torch.int64)[: 1 if name.endswith(("softmax", "logsumexp", "std")) else 2]:
                for reduce in ("sum", "mul", "mean", "min", "max") if name == "scatter" else (None,):
                    if not shape[0] and "mul" in (reduce, name[-3:]):
                        continue  # with no src at all it gives 0, against 1 for any other empty group
                    # Whole numbers, so that there are ties; no zeros, whose gradient in a product it gets wrong.
                    src = (torch.randint(1, 4, shape) * (2 * torch.randint(2, shape) - 1)).to(dtype)
                    index, out_shape = torch.randint(3, index_shape) * 2, list(shape)
                    out_shape[dim] = 6
                    options = {
                        "index": {},
                        "dim_size": {"dim_size": 6},
                        "out": {"out": torch.randint(0, 3, out_shape).to(dtype)},
                    }[size_from]
                    options |= {"reduce": reduce} if reduce else {}
                    expected = run(real, src, index, dim, options, "cpu")
                    if name == "scatter_logsumexp" and size_from == "out":
                        # Its later source keeps the rows that no term reaches, as ours does. 2.1.2 zeroes them.
                        counts = torch_scatter.scatter_sum(torch.ones_like(src), index, dim, dim_size=6)
                        kept = torch.where(counts > 0, expected[0], options["out"])
                        expected = kept, kept, None
                    torch.testing.assert_close(
                        run(mine, src, index, dim, options, device), expected, equal_nan=True, check_device=False
                    )


def run(function, src, index, dim, options, device):
    options = {key: value.to(device, copy=True) if key == "out" else value for key, value in options.items()}
    has_grad = src.is_floating_point() and src.numel() > 0 and "out" not in options
    src = src.to(device, copy=True).requires_grad_(has_grad)
    results = function(src, index.to(device), dim, **options)
    first = results[0] if isinstance(results, tuple) else results
    grad = torch.autograd.grad(first.sin().sum(), src)[0] if has_grad else None
    if has_grad and function.__module__ == "torch_scatter.composite.std":
        grad = grad.nan_to_num()  # for a group of equal values it gives NaN, where ours gives 0
    return results, options.get("out"), grad

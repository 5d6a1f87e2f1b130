"""parallel.gather, parallel.scatter and nn.DataParallel, and the three examples that use them."""

import copy
import gc
import pickle
import traceback
import warnings
import weakref
from collections import OrderedDict, namedtuple
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch._utils import ExceptionWrapper
from torch.nn.parallel import scatter_gather

import safeops
from examples import list_beside_the_batch, loss_of_another_rank, nan_in_a_replica
from safeops.parallel import gather, scatter
from tests.support import INF, NAN, assert_equal, fault_of, fields, look_up, next_line, pending
from tests.watch.test_model import Apply, spoils_gradient

Pair = namedtuple("Pair", ["left", "right"])
pytestmark = pytest.mark.filterwarnings("error::safeops.SafeOpsWarning")


def replicas_on(device, count=2):
    return [0] * count if device == "cuda" else ["cpu"] * count


def target(device):
    return replicas_on(device)[0]


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert_equal(actual, expected)
    elif isinstance(expected, (dict, list, tuple)):
        items = (each.items() if isinstance(each, dict) else each for each in (actual, expected))
        for pair in zip(*items, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


@pytest.fixture
def stock(device):
    """Torch's pair. Without a GPU, its two kernels are replaced by what they compute."""
    if device == "cuda":
        yield scatter_gather
        return
    split = mock.Mock(apply=lambda devices, _, dim, tensor: tensor.chunk(len(devices), dim))
    join = mock.Mock(apply=lambda _, dim, *tensors: torch.cat(tensors, dim))
    with mock.patch.multiple(scatter_gather, Scatter=split, Gather=join):
        yield scatter_gather


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("size", [1, 4, 7])
def test_as_stock(device, stock, dim, size):
    x, devices = torch.randn(size, size, device=device), replicas_on(device, 3)
    tensors = OrderedDict(a=x, b=[x.long(), (x, None)], c=Pair(x, {"d": x}), e=[])
    for inputs in (x, (tensors, "name", 3, {}, ()), 5):
        assert_same(scatter(inputs, devices, dim), stock.scatter(inputs, devices, dim))
    outputs = scatter(tensors, devices, dim)
    assert_same(gather(outputs, target(device), dim), stock.gather(outputs, target(device), dim))
    assert_same(gather(outputs, target(device), dim), tensors)


def test_scalars_are_stacked(device):
    losses = [torch.tensor(value, device=device, requires_grad=True) for value in (1.0, 2.0)]
    with pytest.warns(UserWarning, match="all input tensors were scalars"):
        joined = gather(losses, target(device))
    joined.square().sum().backward()
    assert (joined.tolist(), [loss.grad.item() for loss in losses]) == ([1, 2], [2, 4])


MISMATCHES = {
    "rank": (lambda t: t[0, 0], "float32 tensor of shape [], but float32 tensor of shape [2, 3]"),
    "size": (lambda t: t[:, :2], "shape [2, 2], but float32 tensor of shape [2, 3]"),
    "dtype": (lambda t: t.half(), "float16 tensor of shape [2, 3], but float32"),
    "none": (lambda t: None, "None, but float32 tensor"),
    "container": (lambda t: [t], "list of length 1, but float32 tensor"),
}


@pytest.mark.parametrize("on_fault", ["raise", "defer", "warn"])
@pytest.mark.parametrize("odd", [0, 2])
@pytest.mark.parametrize("kind", MISMATCHES)
def test_a_mismatch(device, kind, odd, on_fault):
    change, text = MISMATCHES[kind]
    tensor = torch.ones(2, 3, device=device)
    outputs = [{"logits": NAN * tensor, "loss": change(tensor) if n == odd else tensor} for n in range(3)]
    fault = pickle.loads(pickle.dumps(fault_of(gather, outputs, target(device), on_fault=on_fault)))
    assert type(fault) is safeops.ReplicaMismatchError
    assert fields(fault, "argument", "replica", "device", "count") == ('output["loss"]', odd, tensor.device, 1)
    assert f'output["loss"] differs in replica {odd} on {tensor.device}' in str(fault)
    assert text in str(fault)
    assert fault.to_dict()["replica"] == odd


def test_structures_that_differ(device):
    t = torch.ones(2, device=device)
    for first, second, path, text in [
        ({"a": t}, {"b": t}, "output", "dict with keys ['b'], but dict with keys ['a']"),
        (Pair(t, [t]), Pair(t, [t, t]), "output.right", "list of length 2, but list of length 1"),
        ((t, "cat"), (t, "dog"), "output[1]", "'dog', but 'cat'"),
    ]:
        fault = fault_of(gather, [first, second], target(device))
        assert (fault.argument, fault.replica, text in str(fault)) == (path, 1, True)
    with pytest.raises(TypeError, match=r'output\["n"\] is of type float'):
        gather([{"n": 1.0}, {"n": 2.0}], target(device))
    with pytest.raises(IndexError, match="at least one replica"):
        gather([], target(device))


def test_a_non_finite_output(device):
    outputs = [{"loss": torch.tensor(values, device=device)} for values in ([1.0, 2.0], [3.0, -INF])]
    expected = ('output["loss"]', (1,), -INF, 1)
    assert fields(fault_of(gather, outputs, target(device)), "argument", "position", "value", "replica") == expected
    assert gather(outputs, target(device), on_fault="defer")["loss"].tolist() == [1, 2, 3, -INF]
    assert fields(pending(), "argument", "position", "value", "replica") == expected
    assert gather(outputs, target(device), finite="nan")["loss"].tolist() == [1, 2, 3, -INF]


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_inside_a_transform_only_what_it_does_not_wrap_is_scanned(transform, device):
    bad = torch.full((2, 1), NAN, device=device)
    conjugate = (bad * 1j).conj()
    transform(lambda x: gather([x, x], device).sum())(bad)
    assert fault_of(transform(lambda _: gather([conjugate], device)), bad).argument == "output"


def warnings_of(inputs, device):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scatter(inputs, replicas_on(device))
    assert all((each.category, each.filename) == (safeops.SafeOpsWarning, __file__) for each in caught)
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("references", [list("abcd"), tuple("abcd"), np.zeros((4, 2)), [[1], [2], [3], [4]]])
def test_a_list_as_long_as_the_batch(device, references):
    x = torch.ones(4, 3, device=device)
    for other in (x, torch.tensor([1, 2, 3, 4]), torch.arange(4.0)):
        (text,) = warnings_of({"x": x, "refs": references, "other": other}, device)
        assert 'inputs["refs"]' in text
        assert "torch.arange(4)" in text
    assert warnings_of({"x": x, "refs": references, "positions": torch.arange(4, device=device)}, device) == []
    assert warnings_of({"x": x, "refs": references[:3]}, device) == []


def test_tensors_out_of_step(device):
    x = torch.ones(4, 3, device=device)
    (text,) = warnings_of({"mask": x[:3], "x": x, "y": x}, device)
    assert 'inputs["x"] has 4, but inputs["mask"] has 3' in text
    (text,) = warnings_of({"x": x, "images": [x.T] * 4}, device)
    assert 'inputs["images"] (list of length 4)' in text
    assert warnings_of((x, x, x, [x] * 4), device) == []


def test_a_warning_names_the_argument_once(device):
    model = safeops.nn.DataParallel(list_beside_the_batch.Scorer().to(device), replicas_on(device))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            model(torch.ones(2, 1, 8), torch.tensor([1, 1]), [np.zeros(1)] * 2, positions=torch.tensor([0, 0]))
    (warning,) = [each for each in caught if each.category is safeops.SafeOpsWarning]
    assert str(warning.message).startswith("parallel.scatter: references (list of length 2)")


def network(device):
    layers = OrderedDict(table=safeops.nn.Embedding(10, 4), head=nn.Linear(4, 4, bias=False), norm=nn.BatchNorm1d(4))
    return nn.Sequential(layers).to(device)


def test_data_parallel_trains_as_the_chunks_would(device):
    net, ids = network(device), torch.arange(7, device=device)
    twin = copy.deepcopy(net)
    model = safeops.nn.DataParallel(net, replicas_on(device))
    assert isinstance(model, nn.DataParallel)
    assert list(model.state_dict()) == [f"module.{key}" for key in net.state_dict()]
    output = model(input=ids)
    expected = [twin(ids[:4])]
    assert_equal(net.norm.running_mean, twin.norm.running_mean)  # the first replica's buffers are the ones kept
    expected.append(twin(ids[4:]))
    torch.testing.assert_close(output, torch.cat(expected))
    for result in (output, torch.cat(expected)):
        result.pow(3).sum().backward()
    torch.testing.assert_close([p.grad for p in net.parameters()], [p.grad for p in twin.parameters()])
    with torch.no_grad():
        assert not pickle.loads(pickle.dumps(model))(ids).requires_grad


def test_a_short_batch_is_split_as_in_stock(device, stock):
    model, x = safeops.nn.DataParallel(nn.Identity(), replicas_on(device)), torch.ones(1, 2, device=device)
    for args, kwargs in [((x,), {"flag": True}), ((), {"x": x}), ((x,), {}), ((), {})]:
        assert_same(model.scatter(args, kwargs, model.device_ids), stock.scatter_kwargs(args, kwargs, model.device_ids))


def test_a_note_stays_short_beside_a_vocabulary(device):
    model = safeops.nn.DataParallel(Apply(lambda _, x, words: words["missing"]), replicas_on(device))
    with pytest.raises(KeyError) as caught:
        model(torch.ones(4), {str(number): number for number in range(1000)})
    (note,) = caught.value.__notes__
    assert "rest[0]: dict of length 1000 (not split)" in note
    assert len(note.splitlines()) < 40


def test_a_transformers_model(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=30, n_positions=8, n_embd=8, n_layer=1, n_head=2, use_cache=False)
    net, ids = transformers.GPT2LMHeadModel(config).to(device).eval(), torch.randint(30, (4, 3), device=device)
    with pytest.warns(UserWarning, match="scalars"):
        output = safeops.nn.DataParallel(net, replicas_on(device))(ids, labels=ids)
    expected = net(ids, labels=ids)
    assert type(output) is type(expected)
    torch.testing.assert_close((output.logits, output.loss.mean()), (expected.logits, expected.loss))


def test_without_replicas_it_is_the_module(device):
    net, ids = network(device), torch.arange(4, device=device)
    assert_equal(safeops.nn.DataParallel(net, replicas_on(device, 1))(ids), net(ids))
    if not torch.cuda.is_available():
        assert_equal(safeops.nn.DataParallel(net, [0, 1])(ids), net(ids))
    with pytest.raises(ValueError, match="all on GPUs or all on the CPU"):
        safeops.nn.DataParallel(net, ["cpu", 0])


def check_a_fault_in_replica_1(model, device):
    with pytest.raises(safeops.OutOfBoundsError) as caught:  # noqa: PT012
        site = next_line()
        model(torch.tensor([1, 2, 3, 44]))
    expected = ("module.table", (1,), 44, device, site)
    assert fields(caught.value, "module", "position", "value", "device", "call_site") == expected
    assert caught.value.replica == 1
    with safeops.collect() as faults:
        model(torch.tensor([1, 2, 3, 44]))
    assert [fields(fault, "module", "position", "value", "device") for fault in faults] == [expected[:4]]
    assert model(torch.arange(4)).shape == (4, 4)


def test_a_fault_in_a_replica(device):
    model = safeops.nn.DataParallel(network(device), replicas_on(device))
    check_a_fault_in_replica_1(model, model.module.head.weight.device)
    fault = fault_of(model, torch.tensor([33, 2, 3, 44]))
    assert [fields(each, "replica", "value") for each in (fault, *fault.others)] == [(0, 33), (1, 44)]


class Picky(Exception):
    def __init__(self, code, reason):
        super().__init__(code, reason)


def test_another_exception_keeps_its_type_and_frees_the_batch(device):
    seen = []

    def forward(_, x, extras):
        seen.append(weakref.ref(x))
        if len(x) < 3:
            raise Picky(7, "short")
        return x

    model = safeops.nn.DataParallel(Apply(forward), replicas_on(device))
    gc.disable()
    try:
        try:
            model(torch.ones(5, 2), {"mask": torch.ones(5).bool(), "names": ["a"], "scale": 2})
        except Picky as error:
            args, text = error.args, "".join(traceback.format_exception(error))
        assert [reference() for reference in seen] == [None, None]
    finally:
        gc.enable()
    assert args == (7, "short")
    for line in (
        'raise Picky(7, "short")',
        f"In replica 1 of 2, on {device}",
        "x: float32 tensor of shape [2, 2] (float32 tensor of shape [5, 2] before the split)",
        'rest[0]["mask"]: bool tensor of shape [2] (bool tensor of shape [5] before the split)',
        'rest[0]["names"]: list of length 1 (not split)',
    ):
        assert line in text


@pytest.mark.parametrize("prefix", ["", "module."])
def test_watching_replicas(device, prefix):
    middle = Apply(lambda self, x: self.spoil(x) if len(x) == 2 else x, spoil=spoils_gradient())
    net = nn.Sequential(nn.Linear(4, 4), middle, nn.Linear(4, 4)).to(device)
    model = safeops.nn.DataParallel(net, replicas_on(device))

    def faults_of(rows):
        with safeops.collect() as faults, safeops.watch(model if prefix else net):
            model(torch.randn(rows, 4)).sum().backward()
        return [fields(fault, "module", "phase", "replica") for fault in faults]

    assert faults_of(6) == []
    assert faults_of(5) == [(f"{prefix}1.spoil", "backward", 1)]
    net[2].bias.data[0] = NAN
    assert [fault[:2] for fault in faults_of(6)] == [(f"{prefix}2", "forward")]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.gpu
def test_two_gpus():
    model, second = safeops.nn.DataParallel(network("cuda:0"), [0, 1]), torch.device("cuda", 1)
    check_a_fault_in_replica_1(model, second)
    outputs = [torch.ones(2, device="cuda:0"), torch.ones((), device=second)]
    assert fields(fault_of(gather, outputs, 0), "replica", "device") == (1, second)
    model.module.table.finite = "off"
    model.module.table.weight.data[3, 0] = NAN
    with safeops.collect() as faults, safeops.watch(model):
        model(torch.arange(4))
    assert [fields(fault, "module", "argument", "device") for fault in faults] == [("module.table", "weight", second)]


@pytest.mark.gpu
def test_a_fault_leaves_stock_data_parallel_with_its_fields():
    fault = fault_of(nn.DataParallel(network("cuda:0"), [0, 0]), torch.tensor([1, 2, 3, 44]))
    assert fields(fault, "module", "position", "value") == ("table", (1,), 44)


def test_a_fault_leaves_a_worker_with_its_fields():
    loader = torch.utils.data.DataLoader([7], num_workers=1, collate_fn=lambda ids: look_up(ids, "cpu"))
    batches = iter(loader)
    fault = fault_of(next, batches)
    assert list(batches) == []  # and so its worker ends
    assert fields(fault, "position", "value", "valid") == ((0,), 7, range(3))
    assert "in DataLoader worker process 0" in str(fault)
    with pytest.raises(KeyError, match="Caught KeyError somewhere"):
        ExceptionWrapper((KeyError, KeyError("a"), None), where="somewhere").reraise()


@pytest.fixture
def examples_on(device, monkeypatch):
    for example in (nan_in_a_replica, loss_of_another_rank, list_beside_the_batch):
        monkeypatch.setattr(example, "DEVICES", replicas_on(device, len(example.DEVICES)))


def test_the_nan_in_a_replica(device, examples_on):
    activation, parameter = nan_in_a_replica.main()
    assert fields(activation, "replica", "module", "argument") == (1, "module.attention.qkv", "output")
    assert activation.position[:2] == (1, 2)
    assert fields(parameter, "module", "argument", "position") == ("module.attention.out", "weight", (4, 9))


def test_the_loss_of_another_rank(device, examples_on):
    assert [(type(fault), fault.argument, fault.replica) for fault in loss_of_another_rank.main()] == [
        (safeops.NonFiniteError, 'output["loss"]', 1),
        (safeops.ReplicaMismatchError, 'output["loss"]', 1),
    ]


def test_the_list_beside_the_batch(device, examples_on):
    with pytest.raises(ValueError, match=r"shapes \(30,\) \(43,\)") as caught:
        list_beside_the_batch.score(list_beside_the_batch.Scorer())
    (note,) = caught.value.__notes__
    assert note.startswith("In replica 2 of 3")
    assert "references: list of length 18 (not split)" in note
    assert "positions: int64 tensor of shape [6] (int64 tensor of shape [18] before the split)" in note
    assert list_beside_the_batch.score(list_beside_the_batch.MendedScorer()).shape == (18,)

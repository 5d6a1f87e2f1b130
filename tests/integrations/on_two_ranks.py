"""What test_distributed.py runs under torchrun. Starting ranks is slow, so one launch runs every scenario."""

import copy
import datetime
import itertools
import json
import sys
import threading
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import safeops
from examples import with_ddp
from tests.cases import CASES
from tests.integrations.test_distributed import SCENARIOS
from tests.support import NAN, assert_equal, fault_of, fields, look_up


def network(embedding):
    torch.manual_seed(0)
    return nn.Sequential(embedding(10, 4), nn.Linear(4, 1))


def trained_alone(steps):
    """Stock, in one process, on both ranks' batches."""
    model = network(nn.Embedding)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        optimizer.zero_grad()
        model(torch.tensor([step, 0, step, 1])).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def every_rank_gets_every_fault(rank, _):
    with safeops.collect(all_ranks=True) as faults:
        look_up([10 + rank], "cpu")
    assert [fields(fault, "rank", "value") for fault in faults] == [(0, 10), (1, 11)]
    assert "on cpu of rank 1" in str(faults[1])
    with torch.inference_mode(), safeops.collect(all_ranks=True) as faults:
        look_up([10 * rank], "cpu")
    assert [fault.rank for fault in faults] == [1]
    assert fault_of(safeops.parallel.gather, [torch.ones(1), None], "cpu").rank == rank


def a_clean_step_costs_one_all_reduce(*_):
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
        mock.patch.object(dist, "all_gather_object") as all_gather,
        safeops.collect(all_ranks=True) as faults,
    ):
        look_up([1], "cpu")
    assert (faults, all_gather.call_count, [call.args[0].numel() for call in all_reduce.mock_calls]) == ([], 0, [1])


def a_group_keeps_to_itself(rank, _):
    groups = [dist.new_group([0]), dist.new_group([1])]
    with safeops.collect(group=groups[rank]) as faults:
        look_up([7 * rank], "cpu")
    assert [fault.rank for fault in faults] == [1] * rank
    with pytest.raises(ValueError, match="that this rank belongs to"), safeops.collect(group=groups[1 - rank]):
        pass


def ddp_skips_a_bad_batch(rank, _):
    model, skipped = with_ddp.train(torch.device("cpu"))
    assert [fields(fault, "rank", "value", "module") for fault in skipped] == [(1, 99, "module.0")]
    weights = [None, None]
    dist.all_gather_object(weights, list(model.parameters()))
    assert_equal(*weights)
    torch.testing.assert_close(weights[rank], trained_alone([0, 1, 3]))


def ddp_skips_a_nan(rank, _):
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Tanh(), nn.Linear(1, 1)))
    with safeops.watch(model), safeops.collect(all_ranks=True) as faults:
        model(torch.tensor([NAN if rank else 1.0])).sum().backward()
    assert [fields(fault, "rank", "op", "argument") for fault in faults] == [(1, "watch", "inputs[0]")]


def only_the_rank_of_birth_names_the_op(rank, mesh):
    class Root(nn.Module):
        def forward(self, x):
            return (x * 0 + self.offset).sqrt()

    for wrap in (
        nn.parallel.DistributedDataParallel,
        lambda net: [fully_shard(each, mesh=mesh) for each in (net[0], net)][1],
    ):
        net = nn.Sequential(nn.Linear(2, 2), Root(), nn.Linear(2, 2))
        model = wrap(net)
        for offset, found in [(1, []), (-1, [(1, "sqrt", "forward")]), (0, [(1, "sqrt", "backward")])]:
            net[1].offset = offset if rank else 1
            model.zero_grad()
            with safeops.watch(), safeops.collect(all_ranks=True) as faults:
                model(torch.ones(2)).sum().backward()
            assert [(fault.rank, fault.origin.op, fault.origin.phase) for fault in faults] == found


def fsdp_trains_an_embedding(rank, mesh):
    model = network(safeops.nn.Embedding)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(ids):
        optimizer.zero_grad()
        with safeops.collect(all_ranks=True) as faults, safeops.watch(model):
            model(torch.tensor(ids)).square().mean().backward()
        if not faults:
            optimizer.step()
        return [fields(fault, "rank", "module", "argument", "valid") for fault in faults]

    assert [step([0, rank]), step([1, 10 * rank]), step([9, rank])] == [[], [(1, "0", "input", range(10))], []]
    torch.testing.assert_close([p.full_tensor() for p in model.parameters()], trained_alone([0, 9]))
    model[1].weight.detach().to_local().fill_(NAN)
    assert step([0, rank]) == [(0, "1", "weight", None), (1, "1", "weight", None)]


def dtensor_lookups_match_stock(_, mesh):
    torch.manual_seed(0)
    ids, grad = torch.tensor([[0, 6, 3], [4, 4, 1], [5, 3, 6]]), torch.randn(3, 3, 5)  # no size divides evenly
    table = torch.randn(7, 5, requires_grad=True)
    placements = [Replicate(), Shard(0), Shard(1)]
    for of_table, of_ids, padding_idx in itertools.product(placements, placements, [None, 1, -3]):
        sharded = distribute_tensor(table.detach(), mesh, [of_table]).requires_grad_()
        rows = safeops.embedding(distribute_tensor(ids, mesh, [of_ids]), sharded, padding_idx).full_tensor()
        expected = F.embedding(ids, table, padding_idx)
        assert_equal(rows, expected)
        rows.backward(grad)
        torch.testing.assert_close(sharded.grad.full_tensor(), torch.autograd.grad(expected, table, grad)[0])


def dtensor_ids_are_checked_against_the_whole_table(rank, mesh):
    for style in (RowwiseParallel(input_layouts=Replicate()), ColwiseParallel(output_layouts=Replicate())):
        whole = network(safeops.nn.Embedding)[0]
        module = parallelize_module(copy.deepcopy(whole), mesh, style)
        assert_equal(module(torch.tensor([9, 0])), whole(torch.tensor([9, 0])))
        for bad in (10, -1):
            fault = fault_of(module, torch.tensor([9, bad]))
            assert fields(fault, "argument", "position", "value", "valid") == ("input", (1,), bad, range(10))
        with safeops.collect() as faults:
            assert_equal(module(torch.tensor([-1, 10])), torch.zeros(2, 4))
        assert [fault.count for fault in faults] == [2]
    table = torch.ones(4, 2)
    table[3, 1] = NAN
    with safeops.collect(all_ranks=True) as faults:
        safeops.embedding(distribute_tensor(torch.tensor([3]), mesh), distribute_tensor(table, mesh, [Shard(0)]))
    assert [fields(fault, "rank", "argument", "position") for fault in faults] == [(1, "weight.to_local()", (1, 1))]


def other_uses_of_a_dtensor_are_refused(_, mesh):
    ids, table = distribute_tensor(torch.tensor([1]), mesh), distribute_tensor(torch.ones(4, 2), mesh, [Shard(0)])
    with pytest.raises(RuntimeError, match="both must be"):
        safeops.embedding(torch.tensor([1]), table)
    for option in ({"max_norm": 1.0}, {"sparse": True}):
        with pytest.raises(NotImplementedError, match=next(iter(option))):
            safeops.embedding(ids, table, **option)
    for case in CASES:
        if case.op != "embedding":
            inputs = [distribute_tensor(tensor, mesh) for tensor in case.inputs("cpu")]
            with pytest.raises(NotImplementedError, match="is a DTensor"):
                case.call(safeops, *inputs)


def hang_after_a_fault(rank, _):
    """The rank's traceback never comes, and so nothing but safeops can have printed the fault."""
    try:
        look_up([55 * rank], "cpu")
    finally:
        dist.barrier()
        if rank:
            threading.Event().wait()
    sys.exit(3)  # has torchrun end the other


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    rank, mesh, failures = dist.get_rank(), init_device_mesh("cpu", (2,)), {}
    for name in SCENARIOS:
        try:
            failures[name] = globals()[name](rank, mesh)
        except BaseException:  # pytest's own failures are no Exception
            failures[name] = traceback.format_exc()
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(failures))
    hang_after_a_fault(rank, mesh)

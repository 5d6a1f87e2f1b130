"""Bugs of kinds that people report, in plain torch: each must be named, and given the right likely cause or none."""

import struct

import pytest
import torch
import torch.nn.functional as F

import safeops
from tests.faults.reported_cases import lookup
from tests.support import INF, NAN, fault_of


def classify(labels, classes, **options):
    return F.cross_entropy(torch.zeros(len(labels), classes), torch.tensor(labels), **options)


def aggregate(targets, nodes, value=1.0, dtype=torch.float32):
    messages = torch.full((len(targets), 1), value, dtype=dtype)
    return torch.zeros(nodes, 1, dtype=dtype).index_add(0, torch.tensor(targets), messages)


def pick(*indices):
    return torch.zeros(10)[torch.tensor(indices)]


def mark_the_last_column():
    mask = torch.tensor([[0, 1, 0], [2, 2, 0], [1, 0, 0]])
    mask[:, 2] = 255
    return F.one_hot(mask, num_classes=3)


def draw_on_the_edge():
    cells = (torch.tensor([[0.2, 0.4], [0.5, 1.0]]) * 8).long()
    torch.zeros(8, 8)[cells[:, 0], cells[:, 1]] = 1.0


def sample_at_a_low_temperature():
    return torch.multinomial((torch.tensor([[1.0, 2, 3], [1, 900, 3]]).half() / 0.01).softmax(-1), 1)


# The program, then: op, argument, position, value, valid, count, and a phrase of the hint.
FIELD_CASES = {
    "added token": (
        lambda: lookup([[3, 9, 14, 7], [8, 21, 50, 50]], 50),
        ("embedding", "input", (1, 2), 50, range(50), 2, "tokens were added"),
    ),
    "positions past the table": (
        lambda: lookup(torch.arange(16)[None] + 2, 16),
        ("embedding", "input", (0, 14), 16, range(16), 2, "sequence is longer"),
    ),
    "one-based labels": (
        lambda: classify([1, 3, 5, 2, 4, 5], 5),
        ("cross_entropy", "target", (2,), 5, range(5), 2, "run from 1 to 5"),
    ),
    "wrong ignore value": (
        lambda: classify([-100, 4, -1, 0, -1], 7),
        ("cross_entropy", "target", (2,), -1, range(7), 2, "ignore_index is -100; pass ignore_index=-1"),
    ),
    "void label": (mark_the_last_column, ("one_hot", "input", (0, 2), 255, range(3), 3, "unlabelled pixels")),
    "masked after the gather": (
        lambda: torch.zeros(2, 3, 11).gather(2, torch.tensor([[-100, 4, 9], [-100, -100, 2]])[..., None]),
        ("gather", "index", (0, 0, 0), -100, range(11), 3, "gather has no ignore_index"),
    ),
    "raw node ids": (
        lambda: torch.zeros(4, 8).scatter_add(
            0, torch.tensor([0, 702, 3, 915])[:, None].expand(-1, 8), torch.ones(4, 8)
        ),
        ("scatter_add", "index", (1, 0), 702, range(4), 16, "raw node ids"),
    ),
    "coordinate on the edge": (draw_on_the_edge, ("index_put", "indices[1]", (1,), 8, range(-8, 8), 1, None)),
    "NaN cast to long": (  # the result that x86-64 gives
        lambda: pick(2, -(2**63), 6),
        ("index", "indices[0]", (1,), -(2**63), range(-10, 10), 1, "cast to an integer"),
    ),
    "lengths as offsets": (
        lambda: F.embedding_bag(torch.arange(1, 7), torch.ones(9, 2), torch.tensor([0, 4, 2]), mode="sum"),
        ("embedding_bag", "offsets", (2,), 2, None, 1, "lengths"),
    ),
    "half logits": (sample_at_a_low_temperature, ("multinomial", "input", (1, 0), NAN, None, 3, "overflowed float16")),
    "half accumulator": (
        lambda: aggregate([0, 1, 1, 1], 3, 30000.0, torch.half),
        ("index_add", "output", (1, 0), INF, None, 1, "float16 overflow"),
    ),
}


@pytest.mark.parametrize("on_fault", ["raise", "defer"])
@pytest.mark.parametrize("name", FIELD_CASES)
def test_field_cases(name, on_fault, device):
    program, (*expected, phrase) = FIELD_CASES[name]
    guarded = safeops.guard(on_fault=on_fault, finite="all" if name == "half accumulator" else "auto")(program)
    with torch.device(device):
        fault = fault_of(guarded)
        assert pick(9).item() == 0
    assert repr([fault.op, fault.argument, fault.position, fault.value, fault.valid, fault.count]) == repr(expected)
    assert [phrase in hint for hint in fault.hints] == ([True] if phrase else [])
    assert all(f"  help: {hint}" in str(fault) and "likely" in hint for hint in fault.hints)
    assert str(fault).isascii()
    if name == "raw node ids":
        assert "16 of 32 indices are out of range (2 of 4 before the index was expanded)" in str(fault)


def bits(code, *numbers):
    return int.from_bytes(struct.pack(code, *numbers), "little", signed=True)


def gather_of(value, dtype=torch.float32):
    return safeops.index_select(torch.tensor([value], dtype=dtype), 0, torch.tensor([0]))


def cache_step(place):
    return torch.zeros(1, 2, 8, 4).index_copy_(2, torch.tensor([place]), torch.ones(1, 2, 1, 4))


def bce(value, target=1.0):
    return F.binary_cross_entropy(torch.tensor([value]), torch.tensor([target]))


# By a phrase of the hint: programs that must get it, and near misses that must not.
RULES = {
    "tokens were added": (
        [
            lambda: lookup([5, 50258, 7], 50257),
            lambda: classify([3, 32000], 32000),
            lambda: lookup([[100]], 100, "wte"),
            lambda: lookup([[7, 9, 100, 101]], 100),
        ],
        [
            lambda: lookup([5, 90000], 50257),
            lambda: lookup([0, 2], 2),
            lambda: classify([3, 6000], 6000),
            lambda: lookup([5, 943], 943, "user_emb"),
            lambda: lookup([[100]], 100),
            lambda: lookup([0, 16], 16, "token_type_embeddings"),
            lambda: lookup([3, -2, 100], 100),
        ],
    ),
    "sequence is longer": (
        [
            lambda: lookup(torch.arange(33).expand(2, -1), 32),
            lambda: lookup([[1030]], 1024, "wpe"),
            lambda: lookup(torch.arange(1020, 1030)[None], 1024),
            lambda: cache_step(8),
            lambda: torch.zeros(1, 2, 8, 4).__setitem__((slice(None), slice(None), torch.tensor([8])), 1),
        ],
        [
            lambda: lookup([[7, 9, 32]], 32),
            lambda: lookup([[32, 35, 33, 34, 1]], 32),
            lambda: lookup([[40]], 32, "post_embedding"),
            lambda: lookup([[4000]], 1000, "positive_items"),
            lambda: lookup([[40]], 17, "pos_tag_emb"),
            lambda: cache_step(11),
            lambda: classify([0, 1, 2, 3, 4, 5, 6], 5),
        ],
    ),
    "labels run from 1": (
        [lambda: F.one_hot(torch.tensor([1, 2, 3]), 3)],
        [lambda: classify([1, 5, 6], 5), lambda: pick(10)],
    ),
    "ids run from 1": ([lambda: lookup([4, 31], 31, "day_of_month")], [lambda: lookup([4, 33], 31, "day_of_month")]),
    "likely marks": (
        [lambda: classify([255, 0], 21, ignore_index=-1), lambda: lookup([-1, 3, -1], 9)],
        [
            lambda: classify([-1, -2], 5),
            lambda: classify([255], 255),
            lambda: pick(255),
            lambda: lookup([255, 255], 250, "tok"),
        ],
    ),
    "int16": (
        [lambda: lookup(torch.tensor([5, 40000, 50000]).short().long(), 50257)],
        [
            lambda: lookup([-20000], 30000),
            lambda: lookup([-40000], 50257),
            lambda: lookup([-5], 50257),
            lambda: lookup([1, -200], 151936),
        ],
    ),
    "cast to an integer": (
        [lambda: pick(2**63 - 1), lambda: pick(1, -(2**31) + 1)],
        [lambda: pick(2**62), lambda: pick(10**9)],
    ),
    "uninitialised": (
        [
            lambda: pick(bits("<f", 1.0)),
            lambda: pick(bits("<ff", 0.37, -1.2)),
            lambda: pick(bits("<d", 0.3)),
            lambda: pick(0x7F3A5C001F80),
            lambda: pick(-(2**50), 2**55),
        ],
        [lambda: pick(1_000_000_007), lambda: pick(1_700_000_000_000), lambda: pick(4096)],
    ),
    "raw node ids": (
        [lambda: aggregate([0, 90210], 100), lambda: torch.zeros(5, 2).index_select(0, torch.tensor([800, *[0] * 11]))],
        [
            lambda: aggregate([0, 100], 100),
            lambda: aggregate([-7, 900], 100),
            lambda: lookup([900], 100),
            lambda: torch.zeros(4, 2).index_select(0, torch.tensor([1, 30])),
        ],
    ),
    "float16": (
        [lambda: gather_of(INF, torch.half)],
        [
            lambda: gather_of(INF, torch.bfloat16),
            lambda: gather_of(NAN, torch.half),
            lambda: torch.tensor([NAN]).multinomial(1),
        ],
    ),
    'finite="nan"': (
        [lambda: gather_of(-INF), lambda: gather_of(-INF, torch.half)],
        [
            lambda: gather_of(INF),
            lambda: F.embedding(torch.tensor([0]), torch.tensor([[-INF]])),
            lambda: safeops.index_add(torch.zeros(1), 0, torch.tensor([0, 0]), torch.full((2,), -3e38)),
        ],
    ),
    "logits": (
        [lambda: bce(2.5), lambda: bce(-0.3), lambda: torch.tensor([-2.3, -0.1]).multinomial(1)],
        [
            lambda: bce(1.000001),
            lambda: bce(NAN),
            lambda: bce(0.5, target=2.0),
            lambda: torch.tensor([1, -1e-8]).multinomial(1),
        ],
    ),
    "lengths": (
        [FIELD_CASES["lengths as offsets"][0]],
        [lambda: F.embedding_bag(torch.arange(3), torch.ones(9, 2), torch.tensor([0, 9]))],
    ),
}


@pytest.mark.parametrize("phrase", RULES)
def test_each_rule_fires_and_holds_back(phrase):
    def is_hinted(program):
        return any(phrase in hint for hint in fault_of(safeops.guard()(program)).hints)

    fires, holds_back = RULES[phrase]
    assert [is_hinted(program) for program in fires] == [True] * len(fires)
    assert [is_hinted(program) for program in holds_back] == [False] * len(holds_back)

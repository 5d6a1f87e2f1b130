"""Likely causes. Each rule reads a fault's evidence, and says nothing rather than guess."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch

from safeops._faults.errors import InvalidValueError, NonFiniteError
from safeops._faults.finding import Finding, Site

_LOOKUPS = ("embedding", "embedding_bag")
_LABEL_OPS = ("cross_entropy", "nll_loss", "one_hot")
_SENTINELS = {-1: "missing or padded entries", -100: "labels to ignore", 255: "unlabelled pixels"}
_CAST_RESULTS = (-(2**63), 2**63 - 1, -(2**31), 2**31 - 1)
_VOCABULARY = 5_000  # with this many classes or more, they are tokens
_POSITION_TABLE = re.compile(r"wpe|position|(?<![a-z])pos_?(emb|enc)", re.IGNORECASE)
_ENTITY_TABLE = re.compile(r"user|item|movie|product|class|label|categor|day|month|hour|week", re.IGNORECASE)
_OTHER_TABLE = re.compile(r"type|segment|tag", re.IGNORECASE)
_TOKEN_TABLE = re.compile(r"wte|tok|word|shared", re.IGNORECASE)


class _BadIndices(NamedTuple):
    op: str
    table: str  # the module's own name and its class, if there is one
    size: int
    lowest: int
    highest: int
    finding: Finding


def hints_for(site: Site, finding: Finding) -> tuple[str, ...]:
    """The rules are in order of how telling their evidence is, and the first that fits is given."""
    if finding.valid is None or finding.lowest is None or finding.highest is None:
        hints = (rule(site, finding) for rule in _VALUE_RULES)
    else:
        module = site.place.module
        table = f"{(module.path or '').rpartition('.')[2]} {module.description.partition('(')[0]}" if module else ""
        bad = _BadIndices(site.op, table, finding.valid.stop, finding.lowest, finding.highest, finding)
        hints = (rule(bad) for rule in _INDEX_RULES)
    return next(((hint,) for hint in hints if hint), ())


def _cast_from_nan(bad: _BadIndices) -> str | None:
    # Arithmetic after the cast may have moved it a little.
    if any(abs(extreme - result) <= 1024 for extreme in (bad.lowest, bad.highest) for result in _CAST_RESULTS):
        return "likely a NaN or an infinity was cast to an integer; check the floats that this index came from"
    return None


def _sentinel(bad: _BadIndices) -> str | None:
    value, ignored = bad.lowest, bad.finding.ignore_index
    if value != bad.highest or value not in _SENTINELS or value == bad.size:
        return None
    is_lone = bad.finding.count == 1 and bad.op not in _LABEL_OPS
    if value == 255 and (is_lone or bad.size > 240 or _TOKEN_TABLE.search(bad.table)):
        return None
    marks = f"{value} likely marks {_SENTINELS[value]}"
    if ignored is not None:
        return f"{marks}, but ignore_index is {ignored}; pass ignore_index={value}, or relabel them"
    return f"{marks}, and {bad.op} has no ignore_index; map it to a valid index first, and mask the result"


def _int16_wrap(bad: _BadIndices) -> str | None:
    # A small negative id is more likely a marker of some kind.
    if -(2**15) <= bad.lowest < -1024 and bad.highest < 0 and bad.highest + 2**16 < bad.size:
        first = int(bad.finding.value.real)
        return f"likely the ids were stored as int16 and wrapped: {first} would be {first + 2**16}; use a wider dtype"
    return None


def _not_integers(bad: _BadIndices) -> str | None:
    value = int(bad.finding.value.real)
    advice = "look for torch.empty, or a view of another dtype"
    if (number := _as_float(value)) is not None:
        return f"these are the bits of the float {number:g}, so likely the index is uninitialised memory; {advice}"
    is_address = value >> 40 in (0x55, 0x56, 0x7F) and value % 8 == 0
    if is_address or (bad.lowest < -(2**40) and bad.highest > 2**40):
        return f"likely the index is uninitialised memory, or an unreduced hash; {advice}"
    return None


def _as_float(value: int) -> float | None:
    """The everyday float that these bits spell, where an id would hardly do so by chance."""

    def is_everyday(number: float) -> bool:
        return 1e-4 < abs(number) < 1e4

    low, high = struct.unpack("<ff", struct.pack("<q", value))
    (double,) = struct.unpack("<d", struct.pack("<q", value))
    if is_everyday(low) and (is_everyday(high) or (abs(value) < 2**32 and value % 2**12 == 0)):
        return float(low)
    return float(double) if is_everyday(double) else None


def _sequence_too_long(bad: _BadIndices) -> str | None:
    finding, length = bad.finding, bad.highest - bad.lowest + 1
    if bad.op in _LABEL_OPS or bad.lowest < bad.size or finding.value != bad.lowest or finding.count < length:
        return None
    is_named = bad.op == "embedding" and _POSITION_TABLE.search(bad.table)
    is_cache_step = bad.op in ("index_copy", "index_put") and finding.total == 1 and finding.dim == 2  # (B, heads, T)
    column, columns = (finding.position[-1], finding.shape[-1]) if finding.position else (0, 1)
    # Positions count from 0, 1 or 2, or else carry on from a cache.
    counts_along = column >= 4 and 0 <= bad.size - column <= 2 and column + length <= columns
    fills_the_end = length >= 4 and column + length == columns and finding.count % length == 0
    if is_named or (bad.lowest == bad.size and (is_cache_step or counts_along or fills_the_end)):
        return (
            f"likely the sequence is longer than the {bad.size:,} positions of this table or cache; "
            "truncate it, or make room for more"
        )
    return None


def _one_based_labels(bad: _BadIndices) -> str | None:
    if bad.op in _LABEL_OPS and bad.lowest == bad.highest == bad.size < _VOCABULARY:
        return f"likely the labels run from 1 to {bad.size}; subtract 1, or else give the model {bad.size + 1} classes"
    if bad.op in _LOOKUPS and bad.lowest == bad.highest == bad.size and _ENTITY_TABLE.search(bad.table):
        return f"likely the ids run from 1 to {bad.size}; subtract 1, or else give the table {bad.size + 1} rows"
    return None


def _added_tokens(bad: _BadIndices) -> str | None:
    is_vocabulary = bad.size >= (_VOCABULARY if bad.op in _LABEL_OPS else 16) and bad.op in (*_LOOKUPS, *_LABEL_OPS)
    if not is_vocabulary or _OTHER_TABLE.search(bad.table) or _ENTITY_TABLE.search(bad.table):
        return None
    if bad.finding.count == bad.finding.total and not _TOKEN_TABLE.search(bad.table):
        return None  # one step of generation, where a position looks the same
    if bad.op in _LABEL_OPS and bad.lowest == bad.highest == bad.size:
        return f"likely the labels count from 1, or tokens were added and the {bad.size:,} outputs were not resized"
    if bad.size <= bad.lowest and bad.highest < bad.size + max(8, bad.size // 50):
        return (
            f"likely tokens were added and the table was not resized; it needs {bad.highest + 1:,} rows or more "
            "(in transformers: model.resize_token_embeddings(len(tokenizer)))"
        )
    return None


def _raw_node_ids(bad: _BadIndices) -> str | None:
    is_graph_op = bad.op.startswith("scatter_") or bad.op in ("index_add", "index_reduce")
    # Anything may select rows, but a list of edges is much longer than the nodes that it joins.
    is_graph_op |= bad.op == "index_select" and bad.finding.total >= 2 * bad.size
    if is_graph_op and bad.finding.dim == 0 and bad.lowest >= bad.size and 2 * bad.size + 8 < bad.highest < 2**40:
        return (
            f"likely these are raw node ids, or those of a larger graph, and not rows 0 to {bad.size - 1:,}; "
            "relabel them, as torch.unique(ids, return_inverse=True) does"
        )
    return None


def _mask(site: Site, finding: Finding) -> str | None:
    is_activation = site.phase == "forward" and finding.argument not in ("output", "weight")
    if finding.kind is NonFiniteError and finding.value == -math.inf and is_activation:
        return '-inf is likely a mask; if so, finite="nan" lets it pass and still stops a NaN'
    return None


def _float16_overflow(site: Site, finding: Finding) -> str | None:
    if finding.dtype != torch.float16 or not isinstance(finding.value, float):
        return None
    if math.isinf(finding.value) and (finding.value > 0 or finding.kind is NonFiniteError):
        return "likely a float16 overflow, past 65,504; compute this part in float32 or bfloat16"
    if math.isnan(finding.value) and site.op == "multinomial":
        return "likely a logit overflowed float16, and softmax made its row NaN; compute the logits in float32"
    return None


def _scores_for_probabilities(site: Site, finding: Finding) -> str | None:
    value = finding.value
    if finding.kind is not InvalidValueError or finding.argument != "input" or not isinstance(value, float):
        return None
    if site.op == "multinomial" and value < -0.01:
        return "likely these are logits or log-probabilities; apply softmax first"
    if site.op == "binary_cross_entropy" and 0.51 < abs(value - 0.5) < math.inf:  # not a rounding error
        return "likely these are logits; use binary_cross_entropy_with_logits"
    return None


def _lengths_for_offsets(site: Site, finding: Finding) -> str | None:
    if finding.argument == "offsets" and finding.complaint.startswith("less than") and finding.value.real >= 0:
        return "likely these are the bags' lengths; offsets are their running total, from 0"
    return None


_INDEX_RULES: tuple[Callable[[_BadIndices], str | None], ...] = (
    _cast_from_nan,
    _sentinel,
    _int16_wrap,
    _not_integers,
    _sequence_too_long,
    _one_based_labels,
    _added_tokens,
    _raw_node_ids,
)
_VALUE_RULES: tuple[Callable[[Site, Finding], str | None], ...] = (
    _mask,
    _float16_overflow,
    _scores_for_probabilities,
    _lengths_for_offsets,
)

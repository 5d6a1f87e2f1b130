"""Likely causes. A rule gives one only where the facts exclude the others. Otherwise it names each, or none."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch

from safeops._faults.errors import InvalidValueError, NonFiniteError
from safeops._faults.record import FaultRecord, Pattern, Site

_LOOKUPS = ("embedding", "embedding_bag")
_LABEL_OPS = ("cross_entropy", "nll_loss", "one_hot")
_SELECTIONS = ("index", "index_select", "gather", "take", "take_along_dim")
_PLACEHOLDERS = (-200, -300, -999, -1000, -9999)
_AT_THE_EDGE = (Pattern.ROW_ENDS, Pattern.ROW_STARTS)
_CAST_RESULTS = (-(2**63), 2**63 - 1, -(2**31), 2**31 - 1)
_VOCABULARY = 5_000  # with this many classes or more, they are tokens
# Those of GPT-2, BERT (uncased, cased, multilingual), RoBERTa, XLM-R, T5, CLIP, Llama 2 and 3, and Qwen2.
_KNOWN_VOCABULARIES = (50257, 30522, 28996, 119547, 50265, 250002, 32128, 49408, 32000, 128256, 151936)
_POSITION_TABLE = re.compile(r"wpe|(?<![a-z])(position|pos_?(emb|enc))", re.IGNORECASE)
_ENTITY_TABLE = re.compile(
    r"user|item|movie|product|class|label|categor|day|month|hour|week|speaker|node|entity|atom", re.IGNORECASE
)
_OTHER_TABLE = re.compile(r"type|segment|tag", re.IGNORECASE)
_TOKEN_TABLE = re.compile(r"wte|tok|word|vocab", re.IGNORECASE)


class _BadIndices(NamedTuple):
    op: str
    table: str  # the module's own name and its class, if there is one
    size: int
    lowest: int
    highest: int
    record: FaultRecord

    @property
    def only_value(self) -> int | None:
        return self.lowest if self.lowest == self.highest else None


def hints_for(site: Site, record: FaultRecord) -> tuple[str, ...]:
    """The rules are in order of how telling their evidence is, and the first that fits is given."""
    if record.valid is None or record.lowest is None or record.highest is None:
        hints = (rule(site, record) for rule in _VALUE_RULES)
    else:
        module = site.location.module
        table = f"{(module.path or '').rpartition('.')[2]} {module.description.partition('(')[0]}" if module else ""
        bad = _BadIndices(site.op, table, record.valid.stop, record.lowest, record.highest, record)
        hints = (rule(bad) for rule in _INDEX_RULES)
    return next(((hint,) for hint in hints if hint), ())


def _cast_from_nan(bad: _BadIndices) -> str | None:
    # Arithmetic after the cast may have moved it a little.
    if any(abs(extreme - result) <= 1024 for extreme in (bad.lowest, bad.highest) for result in _CAST_RESULTS):
        return "likely a NaN or an infinity was cast to an integer, unless this limit is a marker; trace it back"
    return None


def _how_to_ignore(bad: _BadIndices) -> str:
    if (ignored := bad.record.ignore_index) is None:
        return f"and {bad.op} has no ignore_index; map it to a valid index first, and mask the result"
    return f"but ignore_index is {ignored}; pass ignore_index={bad.lowest}, or relabel them"


def _marker(bad: _BadIndices) -> str | None:
    if bad.only_value == -100:
        return f"-100 likely marks labels to ignore, {_how_to_ignore(bad)}"
    if bad.only_value in _PLACEHOLDERS:
        return f"{bad.lowest} likely marks a placeholder, such as an image in a prompt; replace it before this call"
    return None


def _minus_one(bad: _BadIndices) -> str | None:
    record = bad.record
    if bad.only_value != -1:
        return None
    if _looks_padded(record):
        return f"-1 likely marks padding, {_how_to_ignore(bad)}"
    if bad.op not in (*_LABEL_OPS, *_LOOKUPS):  # as likely a length of 0 less 1, or a search that failed
        return None
    if not record.positions:  # the index was gone by the time of the report, so nothing tells the causes apart
        signed = " the labels are -1 and 1," * (bad.size == 2 and bad.op in _LABEL_OPS)
        return (
            f"-1 likely marks padding, it marks missing entries,{signed} or 1 was taken from ids that counted from 0. "
            f"It may be a marker, {_how_to_ignore(bad)}"
        )
    if bad.size == 2 and record.lowest_valid == 1 and bad.op in _LABEL_OPS:
        return "likely the labels are -1 and 1; map -1 to 0, unless it marks entries to ignore"
    if record.highest_valid == bad.size - 1:  # which would not be there if all were one too low
        return f"unless it is a class of its own, -1 likely marks missing or unknown entries, {_how_to_ignore(bad)}"
    return (
        "likely the values count from -1, or 1 was taken from ones that counted from 0, so add 1. "
        f"If not, -1 likely marks missing or unknown entries, {_how_to_ignore(bad)}"
    )


def _looks_padded(record: FaultRecord) -> bool:
    """An offender that opens or closes each row is as likely a special token."""
    is_ragged = len({position[-1] for position in record.positions if position}) > 1
    return record.pattern in _AT_THE_EDGE and is_ragged and sum(size > 1 for size in record.shape) == 2


def _pixel_value(bad: _BadIndices) -> str | None:
    shape, is_label = bad.record.shape, bad.op in _LABEL_OPS
    if bad.only_value != 255 or bad.size > 240 or not (is_label or (len(shape) > 2 and min(shape[-2:]) >= 8)):
        return None
    if len(shape) < 2:
        return f"255 is -1 in uint8; otherwise it likely marks unlabelled pixels or samples, {_how_to_ignore(bad)}"
    void = f"255 likely marks unlabelled pixels, {_how_to_ignore(bad)}"
    if bad.record.highest_valid or not is_label:
        return void
    return f"likely this is a mask that was saved as 0 and 255; divide it by 255. Or else {void}"


def _size_as_marker(bad: _BadIndices) -> str | None:
    record = bad.record
    is_slot = record.pattern is Pattern.WHOLE_ROWS or (record.pattern is Pattern.ROW_ENDS and record.count > 2)
    is_slot &= record.pattern is Pattern.ROW_ENDS or bad.op.startswith("index")  # a gather's rows are often repeats
    if bad.op in _SELECTIONS and bad.only_value == bad.size and is_slot:
        return (
            f"{bad.size:,}, one past the end, likely marks an empty slot, such as a missing neighbour; "
            "add a spare row for it, or replace it and mask the result"
        )
    return None


def _int16_wrap(bad: _BadIndices) -> str | None:
    # A small negative id is more likely a marker of some kind.
    if -(2**15) <= bad.lowest < -1024 and bad.highest < 0 and bad.highest + 2**16 < bad.size:
        first = int(bad.record.value.real)
        return f"likely the ids are signed hashes, or were stored as int16: {first} would be {first + 2**16}"
    return None


def _not_integers(bad: _BadIndices) -> str | None:
    value = int(bad.record.value.real)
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
    record, length = bad.record, bad.highest - bad.lowest + 1
    if bad.op in _LABEL_OPS or bad.lowest < bad.size or record.value != bad.lowest or record.count < length:
        return None
    if _ENTITY_TABLE.search(bad.table):
        return None
    is_cache_step = bad.op in ("index_copy", "index_put") and record.total == 1 and record.dim == 2  # (B, heads, T)
    column, columns = (record.position[-1], record.shape[-1]) if record.position else (0, 1)
    # Positions count from 0, 1 or 2, or else carry on from a cache.
    counts_along = column >= 4 and 0 <= bad.size - column <= 2 and column + length <= columns
    fills_the_end = length >= 4 and column + length == columns and record.count % length == 0
    is_named = bad.op == "embedding" and _POSITION_TABLE.search(bad.table) and column + length == columns
    too_long = f"the sequence is longer than the {bad.size:,} positions of this table or cache"
    if is_named or (bad.lowest == bad.size and is_cache_step):
        return f"likely {too_long}; truncate it, or make room for more"
    if bad.lowest == bad.size and (counts_along or fills_the_end):
        return f"the indices count past the end, so likely they were made for a larger size, as when {too_long}"
    return None


def _is_vocabulary(bad: _BadIndices) -> bool:
    if _OTHER_TABLE.search(bad.table) or _ENTITY_TABLE.search(bad.table):
        return False
    if bad.op in _LABEL_OPS:
        return bad.size in _KNOWN_VOCABULARIES
    return bad.op in _LOOKUPS and (bad.size in _KNOWN_VOCABULARIES or bool(_TOKEN_TABLE.search(bad.table)))


def _added_tokens(bad: _BadIndices) -> str | None:
    if not _is_vocabulary(bad) or bad.lowest < bad.size:
        return None
    if bad.highest >= bad.size + max(8, bad.size // 50):
        return (
            "likely the ids come from another tokenizer than the model's, or its vocabulary was given too small a size"
        )
    return (
        f"likely tokens were added, or not all were counted; the table needs {bad.highest + 1:,} rows or more "
        "(in transformers: model.resize_token_embeddings(len(tokenizer)))"
    )


def _one_too_many(bad: _BadIndices) -> str | None:
    record, is_label = bad.record, bad.op in _LABEL_OPS
    if bad.only_value != bad.size or not (is_label or bad.op in _LOOKUPS):
        return None
    things, more = (
        ("labels", f"the model {bad.size + 1:,} classes") if is_label else ("ids", f"the table {bad.size + 1:,} rows")
    )
    if _looks_padded(record):
        return (
            f"{bad.size:,} likely marks padding, and has no place of its own; ignore it, or give {more}"
            if is_label
            else None
        )
    if record.lowest_valid == 0:
        marker = f", or pass ignore_index={bad.size} if that marks entries to skip" * (record.ignore_index is not None)
        return f"the {things} hold both 0 and {bad.size:,}, so likely one was not counted; give {more}{marker}"
    if is_label and not record.positions and len(record.shape) > 1:  # a label map, where it may well be void
        return None
    if is_label or _ENTITY_TABLE.search(bad.table):
        return f"likely the {things} run from 1 to {bad.size:,}, so subtract 1; or else give {more}"
    return None


def _table_too_small(bad: _BadIndices) -> str | None:
    record = bad.record
    if bad.lowest < bad.size or record.count == record.total:
        return None
    if bad.op in _LABEL_OPS and bad.size < _VOCABULARY and bad.size < bad.highest <= 4 * bad.size:
        misplaced = "the classes are not in dimension 1, " * (len(record.shape) > 1 and bad.op != "one_hot")
        return (
            f"likely {misplaced}the model needs {bad.highest + 1:,} classes or more, or the labels have gaps or are no "
            f"classes, and must be mapped to 0 to {bad.size - 1:,}"
        )
    if bad.op not in _LOOKUPS or bad.highest >= bad.size + max(8, bad.size // 50):
        return None
    is_sequence = len(record.shape) > 1 and record.shape[-1] > 3 and record.pattern is not Pattern.ONE_COLUMN
    is_named = _ENTITY_TABLE.search(bad.table) or _OTHER_TABLE.search(bad.table)
    may_be_tokens = is_sequence and bad.size >= 16 and not is_named and record.pattern is not Pattern.WHOLE_ROWS
    example = ", as when tokens were added and it was not resized" * may_be_tokens
    return f"likely the table is too small for these ids{example}; it needs {bad.highest + 1:,} rows or more"


def _raw_ids(bad: _BadIndices) -> str | None:
    if (
        bad.op in _LOOKUPS
        and _ENTITY_TABLE.search(bad.table)
        and bad.lowest >= bad.size
        and bad.highest > 1.1 * bad.size + 8
    ):
        return (
            f"likely these are raw ids, and not rows 0 to {bad.size - 1:,}; map them to rows, "
            "or size the table by the highest id and not by their number"
        )
    is_graph_op = bad.op.startswith("scatter_") or bad.op in ("index_add", "index_reduce")
    # Anything may select rows, but a list of edges is much longer than the nodes that it joins.
    is_graph_op |= bad.op == "index_select" and bad.record.total >= 2 * bad.size
    if is_graph_op and bad.record.dim == 0 and bad.lowest >= bad.size and 2 * bad.size + 8 < bad.highest < 2**40:
        return (
            f"likely these are raw values, such as raw node ids, and not rows 0 to {bad.size - 1:,}; "
            "relabel them, as torch.unique(ids, return_inverse=True) does"
        )
    return None


def _mask(site: Site, record: FaultRecord) -> str | None:
    is_activation = site.phase == "forward" and record.argument not in ("output", "weight")
    if record.kind is NonFiniteError and record.value == -math.inf and is_activation:
        return '-inf is likely a mask; if so, finite="nan" lets it pass and still stops a NaN'
    return None


def _float16_overflow(site: Site, record: FaultRecord) -> str | None:
    if record.dtype != torch.float16 or not isinstance(record.value, float):
        return None
    if math.isinf(record.value) and (record.value > 0 or record.kind is NonFiniteError):
        return "likely a float16 overflow, past 65,504, or a division by 0; try this part in float32 or bfloat16"
    if math.isnan(record.value) and site.op == "multinomial":
        return "likely a logit overflowed float16, or the row is wholly masked; softmax makes NaN of either"
    return None


def _scores_for_probabilities(site: Site, record: FaultRecord) -> str | None:
    value = record.value
    if record.kind is not InvalidValueError or record.argument != "input" or not isinstance(value, float):
        return None
    if site.op == "multinomial" and value < -0.01:
        return "likely these are logits, log-probabilities or other signed scores; apply softmax first"
    if site.op == "binary_cross_entropy" and 0.51 < abs(value - 0.5) < math.inf:  # not a rounding error
        return "likely these are logits or other raw scores; for logits, use binary_cross_entropy_with_logits"
    return None


def _lengths_for_offsets(site: Site, record: FaultRecord) -> str | None:
    if record.argument == "offsets" and record.complaint.startswith("less than") and record.value.real >= 0:
        return "likely these are the bags' lengths, or are not sorted; offsets are the lengths' running total, from 0"
    return None


_INDEX_RULES: tuple[Callable[[_BadIndices], str | None], ...] = (
    _cast_from_nan,
    _marker,
    _minus_one,
    _pixel_value,
    _int16_wrap,
    _not_integers,
    _sequence_too_long,
    _size_as_marker,
    _added_tokens,
    _one_too_many,
    _table_too_small,
    _raw_ids,
)
_VALUE_RULES: tuple[Callable[[Site, FaultRecord], str | None], ...] = (
    _mask,
    _float16_overflow,
    _scores_for_probabilities,
    _lengths_for_offsets,
)

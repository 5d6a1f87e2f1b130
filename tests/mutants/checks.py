"""Which code is a check, and how to break it. In what it becomes, @ is the code and # the mutant's number."""

_OBJECT = r"\w+(?:(?:\.|->)\w+)*"
_SKIPPED = "(is_thrown(#) ? void() : @)"
_ACCEPTED = "without_refusal(#, [&] { return @; })"
_CLEARED = "cleared(#, @)"

# Every call of these, by folder. \1 is the pattern's first group.
CALLS = {
    "csrc/": {
        rf"{_OBJECT}\.selects": "mutate(#, @, true)",
        rf"{_OBJECT}\.(?:offends|rejects|fails)|overflowed|scan_faulted": "mutate(#, @, false)",
        rf"({_OBJECT})\.marks": r"without_marks(#, \1.magnitudes, @)",
        rf"{_OBJECT}\.mark": _SKIPPED,
        # No call of require_one_device can throw without a GPU.
        r"(?:\w+(?:\.|::))?require(?:_(?!finite|one_device)\w+)?|refuse_overlap": _ACCEPTED,
        r"(?:scan::)?require_finite\w*|(?:runtime::)?raise_if_faulted": _SKIPPED,
        r"(?:kernels::)?is_known_to_be_\w+": "mutate(#, @, true)",
        r"(?:ops::)?is_outside(?:_interval)?": _CLEARED,
    },
    "csrc/torch/guard/": {
        r"(?:\w+\.)?check_(?!and_run)\w+|scan_\w+(?<!scan_result)": _SKIPPED,
        r"(?:is|are)_read\w*": "mutate(#, @, true)",
        r"is_unusable": _CLEARED,
        r"past_the_source": _CLEARED,
    },
}

# The first argument of every call of these. Each operand of a condition's && is a mutant of its own.
FIRST_ARGUMENTS = {
    "csrc/torch/ops/": {r"TORCH_CHECK\w*": "mutate(#, static_cast<bool>(@), true)"},
    "csrc/torch/jobs.cpp": {r"TORCH_CHECK\w*": "mutate(#, static_cast<bool>(@), true)"},
    "csrc/torch/guard/": {
        r"TORCH_CHECK\w*": "mutate(#, static_cast<bool>(@), true)",
        r"\.masked_fill_?(?!\((?:ops::)?is_(?:outside|unusable))": _CLEARED,
    },
}

# The insides of the checks, and those with no name: by file, an expression and the value that it gets instead.
# Any white space matches any other, and [[ ]] picks the expression out of its context.
_CONTAINS = "static_cast<uint64_t>(index) < static_cast<uint64_t>(size)"
VALUES = {
    "csrc/core/bags.h": [
        ("[[bag >= 0]])", "true"),
        ("next <= own.count", "true"),
        ("if ([[reports]])", "false"),
        ("begin != 0", "false"),
    ],
    "csrc/core/checks.h": [
        (_CONTAINS, "index < size"),
        (_CONTAINS, "static_cast<uint64_t>(index) <= static_cast<uint64_t>(size)"),
        (_CONTAINS, "static_cast<uint32_t>(index) < static_cast<uint64_t>(size)"),
        ("excuses_skipped & (index == skipped)", "index == skipped"),
        ("index != skipped", "true"),
        ("bits.high", "0"),
        ("finite == Finite::kNan", "true"),
        ("finite == Finite::kNan", "false"),
        ("format.mantissa_bits + 2", "format.mantissa_bits + 1"),
        ("0x7f", "0x80"),
    ],
    "csrc/core/conditional_scans.h": [
        ("static_cast<int64_t>(load_bits(users + user * user_size, user_size).low) == unused", "false")
    ],
    "csrc/core/counts.h": [("found == key + 1", "true")],
    "csrc/core/fault_record.h": [("(raw = problem.shared.number(unit)) < 0", "false")],
    "csrc/core/job.h": [
        ("raw < 0", "false"),
        ("raw > ids", "false"),
        ("raw != 0", "false"),
        ("!may_start_late", "true"),
        ("raw < offset(bag - 1)", "false"),
    ],
    "csrc/core/layout.cpp": [("[[request.scans_first]] &&", "false"), ("request.dense.numel() == 0", "false")],
    "csrc/core/subscripts.h": [
        ("[[suspected]] ? -1", "0"),
        ("!reports", "false"),
        ("kBadIndex + part == kind", "true"),
    ],
    "csrc/cpu/bag_sums.cpp": [("static_cast<uint64_t>(index) >= plain", "static_cast<uint64_t>(index) > plain")],
    "csrc/cpu/iterator.h": [
        ("static_cast<uint64_t>(index) >= plain", "static_cast<uint64_t>(index) > plain"),
        ("static_cast<uint64_t>(index) >= plain", "static_cast<uint32_t>(index) >= plain"),
        ("rule.contains(rule.skipped)", "false"),
    ],
    "csrc/cuda/bags.cu": [("rows.reports_indices", "false"), ("members == 0", "false")],
    "csrc/cuda/counts.cu": [("batch.is_selected[slot]", "batch.exists[slot]"), ("count == 0", "false")],
    "csrc/cuda/groups.cu": [("batch.is_selected[slot]", "batch.exists[slot]")],
    "csrc/cuda/loss.cu": [
        ("total.has_label == 0", "false"),
        ("other.has_label != 0", "false"),
        ("loss.reports", "false"),
    ],
    "csrc/cuda/run.cu": [("slot.is_conditional", "false")],
    "csrc/cuda/tasks.cu": [("!job.scans_first", "true")],
    "csrc/torch/guard/checks.cpp": [
        ("!call.check.is_rerun", "true"),
        ("highest.has_value()", "false"),
        ("is_double ? INT64_MIN : INT32_MIN", "-1"),
        ("INT64_MAX / lengths.size(-1)", "INT64_MAX"),
        ("[[may_fall_short]] ?", "false"),
        ("if ([[fills]])", "false"),
    ],
    "csrc/torch/guard/intercept.cpp": [
        ("!call.may_be_bad", "true"),
        ("|| [[is_out_of_memory(error)]]", "false"),
        ("must_raise = [[true]]", "false"),
        ("!any_tensor(call, is_not_dense)", "true"),
        ("&& [[is_capturing(call)]]", "false"),
    ],
    "csrc/torch/ops/embedding.cpp": [("rows <= *padding_idx", "false"), ("-rows > *padding_idx", "false")],
    "csrc/torch/ops/arguments.cpp": [("|| [[fits()]]", "true")],
    "csrc/torch/ops/losses.cpp": [("are_labels(input, target)", "false")],
    "csrc/torch/ops/subscripts.cpp": [
        ("if ([[fit]])", "true"),
        ("flat.defined() ? kFarBelowZero : -1", "-1"),
        ("dim > parts[0].dim + 1", "false"),
    ],
}

# The same for tensors, of which only one is computed.
TENSORS = {
    "csrc/torch/guard/checks.cpp": [
        ("offsets.clamp(0, size)", "offsets"),
        ("std::get<0>(offsets.clamp(0, size).cummax(-1))", "offsets.clamp(0, size)"),
        ("is_beyond | (offsets < shifted(offsets.masked_fill(is_beyond, 0)))", "is_beyond"),
        ("lengths.clamp(0, size)", "lengths"),
        ("lengths.clamp(0, size).cumsum(-1).clamp_max(size)", "lengths.clamp(0, size).cumsum(-1)"),
    ],
    "csrc/torch/guard/lookups.cpp": [
        ("ids.clamp_min(0)", "ids"),
        ("offsets.slice(0, 0, 1).zero_()", "offsets"),
        ("sanitized_offsets(offsets, ids.sym_numel())", "offsets"),
    ],
    "csrc/torch/guard/segments.cpp": [
        ("repeats.clamp_min(0)", "repeats"),
        ("offsets - misalignment(offsets, alignment)", "offsets"),
    ],
    "csrc/torch/guard/sparse_tensors.cpp": [
        ("sanitized_offsets(offsets, parts.indices.size(-1))", "offsets"),
        ("offsets.clamp(0, count)", "offsets"),
    ],
}

# Where each step of a rule runs. The runner makes a mutant of each guarded op, whose steps then do nothing.
STEP = (
    "csrc/torch/guard/intercept.cpp",
    "step(call)",
    "(is_unguarded(call.overload.op.schema().name().c_str()) ? void() : @)",
)

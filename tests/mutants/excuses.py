"""The mutants that no test here can catch: a file, a pattern in the line followed by the change, and why."""

_INTERNAL = "its only callers are our own ops, which make or check these tensors first"
_REPEATED = "an earlier or a later check refuses the same calls, in the same words"
_STOCKS = "whatever goes wrong without it, stock then refuses the call in its own words"
_PLANNER = r"items|request\.di[mv]|is_reducible|table\.numel|row_width|reduces|out\.|offsets\.numel|!copy|sums\."
_PLANNER += r"|is_real_float\(dtype"

EXCUSES = [
    ("csrc/core/layout.cpp", rf"require\(({_PLANNER})", "only C++ can reach it, as kernel_test/planner.cpp does"),
    ("csrc/cpu/partition.cpp", r"selects\((first|next)", "it only helps to choose the number of threads"),
    ("csrc/cpu/bags.cpp", r"selects\(ahead", "it only guards a prefetch"),
    ("csrc/cuda/atomic_add.cu", r"selects\(index", "it matters only if the index changes while the kernel runs"),
    ("csrc/cuda/hot_row.cuh", r"selects\(index", "a bad row takes no term, and an empty total is not written"),
    ("csrc/torch/allocation.cpp", "require_dense", _REPEATED),
    ("csrc/torch/bag_kernels.cpp", r"require_alike\(\w+, out\)|require\((lookup|ids\.dim|source\.dim)", _INTERNAL),
    (
        "csrc/torch/bag_kernels.cpp",
        "require_shared_rows",
        "for the table's gradient, its caller makes those that must fit",
    ),
    ("csrc/torch/flat_table.cpp", "require_within", _REPEATED),
    ("csrc/torch/jobs.cpp", r"without require_dense", _REPEATED),
    ("csrc/torch/jobs.cpp", "on one device", "the simulator has no second kind of tensor; a GPU runs its test"),
    ("csrc/torch/jobs.cpp", r"without \(tensor.is_cpu", "it needs a third kind of device"),
    (
        "csrc/torch/kernels.cpp",
        r"require\((Spread|suits_one|at::is_expandable|tensor\.is_cont|is_real_float)",
        _INTERNAL,
    ),
    ("csrc/torch/scan_kernels.cpp", r"require\(", _INTERNAL),
    ("csrc/torch/ops/sparse.cpp", "require_within", _REPEATED),
    ("csrc/torch/guard/checks.cpp", "is_rerun", "a rerun's launch reports nothing, so this only saves it"),
    ("csrc/torch/guard/intercept.cpp", "is_not_dense", "our op refuses such a table, which is then scanned anyway"),
    ("csrc/torch/guard/lookups.cpp", "raise_if_faulted", "the step raises as it ends, so this only saves work"),
    ("csrc/torch/guard/losses.cpp", r"without \(target < 0\)", "it is for CUDA tensors alone; a GPU runs its test"),
    (
        "csrc/torch/guard/moves.cpp",
        r"!is_read_along_dim",
        "a sparse gradient comes out the same with no element to read",
    ),
    ("csrc/torch/guard/pivots.cpp", r"!are_read", "to sanitize pivots that stock never reads changes no result"),
    ("csrc/torch/guard/pooling.cpp", r"shape.size\(\) == 2", _STOCKS),
    ("csrc/torch/guard/segments.cpp", "mask must be boolean", _STOCKS),
]

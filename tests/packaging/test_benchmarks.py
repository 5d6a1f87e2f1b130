"""The benchmarks run, verify what they time, and judge it rightly. No test here asserts a time."""

import inspect
import json
import re
import shutil
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

import safeops
from benchmarks import cli, few_rows, guarded, limits, publishing, speed, tables, targets, timing, tiny
from benchmarks.case import Case
from benchmarks.contenders import RIVAL_MODULES, is_installed
from benchmarks.inputs import edge_targets, ids
from benchmarks.models import Decoder
from benchmarks.plan import Plan, WrongResultError
from benchmarks.stock import STOCK
from benchmarks.verification import Reference
from benchmarks.workers import Workers
from benchmarks.workloads import WORKLOADS
from tests.support import ROOT, STOCK_NAMES, on_another_thread, run_python, stock

SUM = "scatter_add sum, 200k edges x 64, unsorted"
CPU = torch.device("cpu")


@pytest.fixture
def run(tmp_path, monkeypatch, set_threads):
    """Runs the command in this process, and returns its JSON."""
    set_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run(*flags):
        path = tmp_path / "report.json"
        monkeypatch.setattr(sys, "argv", ["benchmarks", "--quick", "--device=cpu", f"--json={path}", *map(str, flags)])
        cli.main()
        return json.loads(path.read_text())

    return run


def test_every_op_is_timed_beside_its_rivals(run, tmp_path):
    flags = ["-s", "ops", "--dtype=bfloat16", "-k", "^(?!.*64 rows)", "-c", "copy", "-c", "finite-off"]
    flags += ["-c", "stock-again"]
    report = run(
        *flags, "-c", "hand-checked", "--shapes=1", "--markdown", tmp_path / "a.md", "--plot", tmp_path / "a.png"
    )
    assert {row["op"] for row in report["cases"]} >= {*STOCK_NAMES, "check_finite", "check_range", "torch_scatter"}
    assert {row["op"].endswith("_") == (row["group"] == "in-place") for row in report["cases"]} == {True}
    for row in report["cases"]:
        rivals = set() if "check" in row["tags"] else {"finite-off", "hand-checked"}
        assert set(row["seconds"]) == {"stock", "safeops", "stock-again", "copy", *rivals}, row
        assert row["speedup"] == row["seconds"]["stock"] / row["seconds"]["safeops"]
    assert (tmp_path / "a.md").read_text(encoding="utf-8").count(" (here values ") == len(report["cases"])
    assert (tmp_path / "a.md").read_text(encoding="utf-8").count("| bfloat16 |") == len(report["cases"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_other_sections(run):
    sections = ("reused", "scaling", "faults", "memory")
    report = run(*(f"-s{name}" for name in sections), "-cstock", "--dtype=float32", "-k", f"^{SUM}$", "-k", "768.*out=")
    assert [len(report[name]) for name in sections] == [1, 1, 1, 2]
    assert [verdict["section"] for verdict in report["targets"]] == list(sections)


def test_each_figure_is_also_given_with_huge_pages(run, tmp_path):
    patterns = ["-k", f"^{SUM}$", "-k", "^index_copy_ 64 rows.*strided"]
    report = run(
        "-s", "ops", "--dtype=float32", *patterns, "--markdown", tmp_path / "a.md", "--plot", tmp_path / "a.png"
    )
    assert [row["group"] for row in report["cases"]] == ["core", "core", "few rows"]
    for row in report["cases"]:
        seconds = row["huge_pages"]["seconds"]
        assert row["huge_pages"]["speedup"] == seconds["stock"] / seconds["safeops"] != row["speedup"]
    assert set(report["cases"][0]["seconds"]) >= {"copy", "finite-off", "hand-checked"}
    assert report["cases"][2]["peak_bytes"].keys() == {"stock", "safeops"}
    text = (tmp_path / "a.md").read_text(encoding="utf-8")
    assert all(words in text for words in ("** when stock has huge pages", "Speed, huge pages", "Our memory"))


def places_in_a_page(plan):
    """Torch starts a large tensor on a page only when it asks for huge pages."""
    places = {tensor.data_ptr() % 4096 for tensor in [torch.empty(2**20 + 100 * i) for i in range(4)]}
    return [{"seconds": {}, "quartiles": {}, "rounds": 1, "speedup": places == {0}}]


def test_only_the_second_process_has_torchs_huge_pages(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with closing(Workers(CPU)) as workers:
        (row,) = speed._also_with_huge_pages(places_in_a_page, Plan(), workers)
    assert (row["speedup"], row["huge_pages"]["speedup"]) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize("rival", RIVAL_MODULES)
def test_a_rival_passes_verification(rival, run):
    if not is_installed(rival):
        pytest.skip(f"needs {rival}")
    pattern = "4096 bags" if rival == "fbgemm" else "torch_scatter (mean|softmax|max with positions), .* x 8"
    rows = run("-s", "ops", "-c", rival, "--dtype=float32", "-k", pattern)["cases"]
    assert {(*row["seconds"], *row["skipped"]) for row in rows} == {("stock", "safeops", rival)}


def test_a_seed_changes_every_cases_shape_and_repeats_itself():
    def shapes(seed):
        make = Plan(quick=True, shapes_seed=seed).maker("bfloat16")
        built = (workload.build(make) for workload in WORKLOADS.values() if not workload.table_elements)
        return [(inputs.values.shape, inputs.index.shape, inputs.limit) for inputs in built]

    usual, other = shapes(None), shapes(1)
    assert all(a != b for a, b in zip(usual, other, strict=True))
    widths = [Plan(shapes_seed=seed).maker("float32").width(64) for seed in (1, *range(20))]
    assert widths[0] == widths[2]
    assert 44 < min(widths) < 56 < 72 < max(widths) < 84


def test_every_in_place_op_writes_a_few_rows_of_each_layout():
    plan, ops = Plan(quick=True), {}
    for key, write in few_rows.WRITES.items():
        ops.setdefault(write.layout, set()).add(few_rows.time_write(key, plan)["op"])
    in_place = {name for name in safeops.__all__ if name.endswith("_")}
    assert list(ops.values()) == [{*in_place, "torch_scatter"}] * 3
    strides = [few_rows._tables(layout, plan.maker("float32"))[0].stride() for layout in ops]
    assert strides == [(64, 1), (1, 7812), (128, 2)]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda table, *_: table,
        lambda table, dim, ids, rows: table.index_copy_(dim, ids, rows * 1.001),
        lambda table, *rest: table.zero_().index_copy_(*rest),
    ],
    ids=["no write", "slightly off", "other rows"],
)
def test_a_wrong_write_of_a_few_rows_is_not_timed(wrong, monkeypatch):
    monkeypatch.setattr(safeops, "index_copy_", wrong)
    with pytest.raises(WrongResultError, match="differs from stock"):
        few_rows.time_write("index_copy_ 64 rows of 500000x64, contiguous", Plan(quick=True))


@pytest.mark.simulator
def test_the_table_of_launches(run, tmp_path):
    report = run("-s", "launches", "--op=index_select", "--markdown", tmp_path / "a.md")
    assert [row["phase"] for row in report["launches"]] == ["forward", "forward with gradients", "backward"]
    assert [verdict["at_most"] for verdict in report["targets"]] == [1, 1, 1, 0]
    assert re.search(r"forward +\| 1 +\| 1 / 0 / 1 \| 1 / 0 / 0 \|", (tmp_path / "a.md").read_text(encoding="utf-8"))


@pytest.fixture
def docs(tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "DOCS", shutil.copytree(ROOT / "docs", tmp_path / "docs"))
    return lambda: {path.name: path.read_bytes() for path in publishing.DOCS.glob("*.*")}


@pytest.fixture
def publish(run, tmp_path):
    """Takes a short run for a whole one."""
    report = run("-s", "ops", "-c", "stock", "--dtype=float32", "-k", f"^{SUM}$")

    def publish(**changes):
        path = tmp_path / "whole.json"
        path.write_text(json.dumps(report | {"is_standard": True, "missing_rivals": [], "hardware": "Z80"} | changes))
        run("--load", path, "--publish")

    return publish


def test_publishing_rewrites_only_what_was_measured(docs, publish):
    before = docs()
    publish()
    after = docs()
    assert {name for name in after if after[name] != before[name]} == {
        "benchmark-results.md",
        "performance.md",
        "speed.png",
    }
    old, new = (pages["benchmark-results.md"].decode().split("\n## ") for pages in (before, after))
    (changed,) = (b for a, b in zip(old, new, strict=True) if a != b)
    assert changed.startswith("Workloads from models\n\nZ80; ")
    assert changed.count("| float32 |") == 2
    old, new = (pages["performance.md"].decode().splitlines() for pages in (before, after))
    assert [line for line in old if not line.startswith("| ops |")] == [x for x in new if not x.startswith("| ops |")]
    assert sum(line.startswith("| ops |") for line in new) == 5
    publish()
    assert docs() == after


@pytest.mark.parametrize(
    "change", [{"is_finished": False}, {"failures": ["wrong"]}, {"skipped": ["memory"]}, {"missing_rivals": ["pyg"]}]
)
def test_an_incomplete_run_is_not_published(change, docs, publish):
    before = docs()
    with pytest.raises(SystemExit):
        publish(**change)
    assert docs() == before


def test_the_launch_bound_step(run):
    report = run("-s", "launch-bound")
    assert list(report["launch_bound"][0]["speedups"]) == ["guard", "watch", "watch(model)", "anomaly"]
    assert [verdict["at_most"] for verdict in report["targets"]] == [1.3, 1.3]


def test_a_loader(run):
    report = run("-s", "loaders", "-k", "token lists")
    assert [(verdict["at_most"], "a loader" in verdict["target"]) for verdict in report["targets"]] == [(1.02, True)]


def test_whole_steps(run):
    report = run("-s", "steps")
    assert {row["model"]: list(row["speedups"]) for row in report["steps"]} == {
        model: ["raise", "defer", "guard"] for model in ("GPT", "GCN", "DLRM")
    }


def test_every_op_has_a_tiny_call(run, tmp_path):
    report = run("-s", "tiny", "--dtype=bfloat16", "--markdown", tmp_path / "a.md")

    def timed(mode, phase):
        return {row["op"] for row in report["tiny"] if (row["mode"], row["phase"]) == (mode, phase)}

    ops = {name for name in safeops.__all__ if "finite" in getattr(getattr(safeops, name), "__annotations__", ())}
    ops = ops - {"convert", "configure", "options", "guard", "enable"} | {*STOCK_NAMES, "check_finite", "check_range"}
    modules, no_gradient = {"nn.Embedding", "nn.EmbeddingBag"}, {"one_hot", "check_finite", "check_range"}
    for mode in ("raise", "defer", "warn"):
        assert timed(mode, "forward") == timed(mode, "backward") | no_gradient == {*ops, *modules, "torch_scatter"}
    for mode in ("guard raise", "guard defer", "guard idle"):
        assert timed(mode, "backward") | no_gradient >= {*STOCK_NAMES, *modules, "index", "take", "put"}
    assert len(report["targets"]) == 7
    assert "| Geometric mean | Forward | With backward | Worst" in (tmp_path / "a.md").read_text(encoding="utf-8")


class InThisProcess:
    """Stands in for the workers, and notes which process each mode was sent to."""

    def __init__(self):
        self.modes = {}

    def call(self, worker, function, mode, *arguments, **environment):
        self.modes.setdefault(worker, set()).add(mode)
        return 1.0 if function in (tiny._sample, guarded._sample) else function(mode, *arguments)

    def close(self):
        pass


def time_tiny_call(op, workers):
    (task,) = tiny.tiny_calls(Plan(patterns=(f"^{op} tiny",), quick=True), workers)
    return task.run()


def test_stock_and_the_guard_each_have_a_process():
    workers = InThisProcess()
    time_tiny_call("index_select", workers)
    assert list(workers.modes.values()) == [{"stock"}, set(tiny.OWN_MODES), set(tiny.GUARD_MODES)]
    with pytest.raises(WrongResultError, match="has imported safeops"):
        tiny._sample("stock", CPU)


@pytest.mark.parametrize(
    ("op", "wrong", "phase"),
    [
        ("index_select", lambda *arguments: torch.index_select(*arguments) * 1.001, "forward"),
        ("index_select", lambda *arguments: torch.index_select(*arguments) * torch.nan, "forward"),
        ("index_select", lambda *arguments: torch.index_select(*arguments).double(), "forward"),
        ("index_select", lambda x, *rest: torch.index_select(2 * x - x.detach(), *rest), "backward"),
        ("index_fill_", lambda destination, *_: destination, "forward"),
    ],
    ids=["slightly off", "nan", "dtype", "gradient", "no write"],
)
def test_a_wrong_tiny_call_is_not_timed(op, wrong, phase, monkeypatch):
    monkeypatch.setattr(safeops, op, wrong)
    with pytest.raises(WrongResultError, match=f"differs from stock in {phase}"):
        time_tiny_call(op, InThisProcess())


def test_tiny_calls_are_made_25_frames_deep():
    depths = []
    timed = timing.Timed(lambda: depths.append(len(inspect.stack(0)) - 1))
    on_another_thread(lambda: tiny._quickest_burst(timed, 2, CPU))  # whose stack starts shallow, as a worker's does
    assert set(depths) == {25}


def test_a_tiny_calls_cost_ignores_disturbed_samples():
    assert tiny.cost([2, 9, 9], [50, 3, 50])["cost"] == 1.5


def test_generation(run, tmp_path):
    report = run("-s", "generation", "--markdown", tmp_path / "a.md")
    assert [row["mode"] for row in report["generation"]] == ["raise", "defer"]
    assert [verdict["at_most"] for verdict in report["targets"]] == [1.02, 1.02]
    assert "| Starts" in (tmp_path / "a.md").read_text(encoding="utf-8")


def test_generation_reads_its_cache_and_repeats_itself():
    model = Decoder()
    tokens = model.generate()
    assert model.generate().equal(tokens)
    with torch.no_grad():
        logits = model(tokens[:, -2:-1], model.steps[-1])
        model.layers[0].values.zero_()
        assert not model(tokens[:, -2:-1], model.steps[-1]).allclose(logits)


def test_a_workload_is_built_inside_the_guard_and_checked_against_stock():
    def build(plan):
        with pytest.raises(IndexError) as caught:
            torch.ones(3)[torch.tensor([3])]
        return lambda: torch.tensor(isinstance(caught.value, safeops.SafeOpsError))

    workers = InThisProcess()
    with pytest.raises(WrongResultError, match='differs from stock in "raise"'):
        guarded._time_workload(guarded.Workload("", build, ("raise",), 1), Plan(quick=True), workers)
    assert workers.modes == {"stock": {"stock"}, "guard": {"raise"}}
    with pytest.raises(WrongResultError, match="has imported safeops"):
        guarded._sample("stock", CPU)


def test_a_workloads_cost_ignores_drift_a_disturbed_round_and_an_odd_start():
    drifting, disturbed, odd = ([2, 4, 8], [3, 6, 12]), ([2, 2, 2], [3, 50, 3]), ([2, 2, 2], [1, 1, 1])
    row = guarded.cost([{"stock": theirs, "guard": ours} for theirs, ours in (drifting, disturbed, odd)])
    assert (row["cost"], row["cost_of_each_start"]) == (1.5, [1.5, 1.5, 0.5])


def test_the_compiled_step_is_skipped_without_transformers(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert run("-s", "compiled")["skipped"] == ["compiled: a compiled GPT-2 step: transformers is not installed"]


@pytest.mark.slow
def test_the_compiled_step(run, tmp_path):
    report = run("-s", "compiled", "--markdown", tmp_path / "a.md")
    assert [(row["mode"], row["backend"]) for row in report["compiled"]] == [("raise", "aot_eager")]
    assert [verdict["at_most"] for verdict in report["targets"]] == [1.02]
    assert "The backend is `aot_eager`" in (tmp_path / "a.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_distilgpt2_and_compile(run):
    report = run("-s", "distilgpt2", "-s", "ops", "-c", "compile", "--dtype=float32", "-k", f"^{SUM}$|distilgpt2")
    assert list(report["distilgpt2"][0]["speedups"]) == ["guard", "watch", "watch(model)", "anomaly"]
    assert [list(row["seconds"]) for row in report["cases"]] == [["stock", "safeops", "compile"]] * 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("perf"), reason="needs perf")
@pytest.mark.parametrize(("who", "library"), [("safeops", "libsafeops.so"), ("stock", "libtorch_cpu.so")])
def test_a_profile_is_of_the_contender_that_was_named(who, library):
    result = run_python("-m", "benchmarks.profile", SUM, "-c", who, "--seconds=1", cwd=ROOT)
    assert result.stdout.startswith(f"{SUM}, float32, forward: "), result.stderr
    assert library in result.stdout
    assert ("libsafeops.so" in result.stdout) == (who == "safeops")


def test_the_script_for_ops_alone(tmp_path):
    flags = ["--quick", "--device=cpu", "--dtype=float16", "--op=embedding", "--on-fault=defer"]
    result = run_python(ROOT / "benchmarks" / "ops.py", *flags, "--json", tmp_path / "a.json", OMP_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "a.json").read_text())
    assert {(row["op"], *row["seconds"]) for row in report["cases"]} == {("embedding", "stock", "safeops")}
    assert [row["mode"] for row in report["tiny"]] == [*tiny.OWN_MODES, *tiny.GUARD_MODES] * 2
    assert (list(report["geometric_means"]), report["steps"]) == (["core"], [])


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["-k", "no such case"], "nothing to measure"),
        (["-k", "("], "no regular expression"),
        (["--device=cuda:99"], "no device cuda:99"),
        (["--rounds=0"], "at least 1"),
        (["--markdown=/no/such/folder/a.md"], "cannot write"),
        (["--plot=a.txt"], ".png or .svg"),
        (["--publish"], "no flag but -s and --rounds"),
        (["--load=/no/such/file.json"], "cannot read a report"),
        ([f"--load={ROOT}/tests/stored/fault.json"], "not written by --json"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, complaint, run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(*flags)
    assert complaint in capsys.readouterr().err


def test_the_baseline_is_stock():
    assert not any("safeops" in (getattr(op, "__module__", "") or "") for op in vars(STOCK).values())
    assert STOCK.embedding is stock.embedding


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x * 1.001, lambda x: x * torch.nan, lambda x: x.detach() + 2 * (x - x.detach())],
    ids=["slightly off", "nan", "gradient"],
)
def test_a_wrong_result_fails_the_run_and_is_not_timed(spoil, run, monkeypatch, tmp_path):
    monkeypatch.setattr(safeops, "scatter_add", lambda *arguments: spoil(torch.scatter_add(*arguments)))
    with pytest.raises(SystemExit, match="1"):
        run("-s", "ops", "-k", f"^{SUM}$", "--dtype=float32")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["cases"] == []
    assert "safeops differs from stock" in report["failures"][0]


def test_an_in_place_op_that_does_nothing_is_wrong(run, monkeypatch):
    monkeypatch.setattr(safeops, "index_fill_", lambda destination, *_: destination)
    with pytest.raises(SystemExit, match="1"):
        run("-s", "ops", "-k", "index_fill_ half")


def test_being_more_exact_than_stock_is_right():
    exact, stocks = torch.tensor([4096.0]), torch.tensor([4000.0]).bfloat16()
    reference = Reference(stocks, lambda: exact)
    assert reference.accepts(exact.bfloat16())
    assert not reference.accepts(torch.tensor([256.0]).bfloat16())


def test_indices_have_the_skew_that_their_names_say():
    counts = ids("Zipf", 1000, 200_000).bincount().sort(descending=True).values
    assert (counts[0] / counts[9]).item() == pytest.approx(10, rel=0.1)
    assert edge_targets("hot node", 100, 10_000).bincount().max().item() == pytest.approx(5050, rel=0.05)
    assert (edge_targets("sorted", 100, 1000).diff() >= 0).all()


def test_contenders_take_turns():
    order = []
    samplers = {name: lambda name=name: order.append(name) or len(order) for name in "ab"}
    row = timing.summary(timing.take_turns(samplers, timing.Rounds(3, 3)))
    assert "".join(order) == "abbaab"
    assert (row["seconds"], row["quartiles"]["b"]) == ({"a": 4, "b": 3}, [2.5, 4.5])


@pytest.mark.parametrize(("seconds", "rounds"), [(0.001, 21), (0.015, 7), (0.03, 5), (0.1, 3), (9, 3)])
def test_slow_calls_take_fewer_rounds(seconds, rounds, monkeypatch):
    calls = []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: len(calls) * seconds))
    timing.take_turns(dict.fromkeys("ab", lambda: calls.append(1)), timing.Rounds(slow_seconds=0.2))
    assert len(calls) == 2 * rounds


def test_peak_memory_sees_scratch_that_was_freed():
    peak = limits.peak_bytes(timing.Timed(lambda: torch.ones(2**26, dtype=torch.uint8).max()), CPU)
    assert peak == pytest.approx(2**26, rel=0.1)


def row(speedup, *tags, op="a", group="core", phase="forward", dtype="float32", rivals=None, **more):
    labels = {"op": op, "tags": tags, "group": group, "phase": phase, "dtype": dtype}
    return labels | {"speedup": speedup, "seconds": {"safeops": 1, **(rivals or {})}} | more


def verdicts(**report):
    return {verdict["target"]: verdict for verdict in targets.judge(cli._empty_report(Plan()) | report)}


def test_verdicts():
    rows = [row(8, "graph max"), row(2, "graph max"), row(9, op="b"), row(0.25, op="c", group="family")]
    rows += [row(0.1, "graph max", group="in-place"), row(100, group="by group")]
    judged = verdicts(cases=rows, faults=[{"cost": 1.5}, {"cost": 2.5}])
    assert [(name, round(verdict["measured"], 2), verdict["met"]) for name, verdict in judged.items()] == [
        ("Mean over families, workloads from models", 6, True),
        ("Mean over families, with every other op", 2.08, False),
        ("Worst case, workloads from models", 2, True),
        ("Worst case, any op", 0.1, False),
        ("Graph max", 4, False),
        ("Time with every index bad, worst", 2.5, False),
    ]


def test_verdicts_with_huge_pages():
    judged = verdicts(cases=[row(4, huge_pages={"speedup": 1}), row(4, op="b", huge_pages={"speedup": 4})])
    mean = judged["Mean over families, workloads from models, when stock has huge pages"]
    assert (mean["measured"], mean["at_least"], mean["met"]) == (pytest.approx(2), 2.3, False)
    assert judged["Worst case, any op"].items() >= {"measured": 4, "with_huge_pages": 1}.items()


def test_verdicts_against_rivals_and_on_a_few_rows():
    memory = {"peak_bytes": {"safeops": 3}, "allowed_bytes": 2}
    rows = [
        row(1, "scatter_max", rivals={"torch-scatter": 8, "pyg": 2}),
        row(1, "scatter_max", rivals={"torch-scatter": 8, "pyg": 50}),
        row(1, "scatter_max", rivals={"pyg": 1000}),
        row(1, "bags", rivals={"fbgemm": 0.9}),
        row(1.4, "mean", dtype="bfloat16", phase="backward"),
        row(1, "mean", phase="backward"),
        row(0.5, group="few rows", growth=90, **memory),
    ]
    expected = {
        "scatter_max, forward, over the faster of torch-scatter and PyG": (4, True),
        "Bags, forward, over FBGEMM": (0.9, False),
        "bfloat16 mean, backward, worst": (1.4, False),
        "Worst case, any op": (0.5, False),
        "Time to write 64 rows in place, into 100 times the table, worst": (90, False),
        "Peak memory to write 64 rows in place, over its allowance, worst": (1.5, False),
    }
    judged = verdicts(cases=rows)
    assert {name: (round(judged[name]["measured"], 2), judged[name]["met"]) for name in expected} == expected


def test_verdicts_on_host_time():
    costs = {"raise": [0.5, 1.62], "defer": [1, 1.69], "warn": [9]}
    costs |= {"guard idle": [1.06], "guard raise": [0.5, 2], "guard defer": [1.25]}
    report = cli._empty_report(Plan()) | {
        "cases": [row(0.9, "nll_loss") | {"kernel_speedup": 2}, row(3, "nll_loss"), row(0.95, "log-probabilities")],
        "tiny": [{"mode": mode, "cost": cost} for mode, each in costs.items() for cost in each],
        "generation": [{"workload": "generation", "mode": "defer", "cost_of_each_start": [1, 1.01, 9]}],
        "compiled": [{"workload": "a step", "mode": "raise", "cost_of_each_start": [1.03]}],
    }
    assert [
        (verdict["target"], verdict.get("at_most"), round(verdict["measured"], 2), verdict["met"])
        for verdict in targets.judge(report)[4:]
    ] == [
        ("nll_loss, worst", None, 0.9, False),
        ("The log-probability gather, worst", None, 0.95, True),
        ('Time of tiny calls in "raise"', 1, 0.9, True),
        ('Time of tiny calls in "raise", worst', 1.5, 1.62, False),
        ('Time of tiny calls in "defer"', 1.2, 1.3, False),
        ('Time of tiny calls in "defer", worst', 1.8, 1.69, True),
        ("Time of tiny calls under the idle guard", 1.05, 1.06, False),
        ('Time of guarded tiny calls in "raise"', 1.1, 1, True),
        ('Time of guarded tiny calls in "defer"', 1.3, 1.25, True),
        ('Time of generation under the guard in "defer"', 1.02, 1.01, True),
        ('Time of a step under the guard in "raise"', 1.02, 1.03, False),
    ]
    assert {tag for workload in WORKLOADS.values() for tag in workload.tags} >= {"nll_loss", "log-probabilities"}


def test_a_gpu_reports_kernel_time_apart(monkeypatch):
    """CUDA's events are mocked: each says how many calls ran between its two records."""
    calls = []

    class Event(SimpleNamespace):
        def record(self):
            self.at = len(calls)

        def synchronize(self):
            pass

        def elapsed_time(self, end):
            return sum(calls[self.at : end.at])

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(timing, "_filler", lambda device: torch.empty(1))
    milliseconds = {"stock": 6, "safeops": 4, "deferred": 3}
    timed = {name: timing.Timed(lambda cost=cost: calls.append(cost)) for name, cost in milliseconds.items()}
    labels = Case(WORKLOADS["scatter_add sum, 200k edges x 64, hot node"], "float32", Plan(quick=True)).row("forward")
    measured = speed.with_speedup(labels | timing.compare(timed, torch.device("cuda"), timing.Rounds(2, 2)))
    report = cli._empty_report(Plan()) | {"device": "cuda", "cases": [measured | {"skipped": {}}]}
    cli._conclude(report, None)
    assert measured["kernel_speedup"] == 2
    assert [verdict["met"] for verdict in report["targets"]] == [True] * 4 + [False]
    assert all(text in tables.markdown(report) for text in ("Ours, kernel", "Ours, wall", "3 ms ±0%"))

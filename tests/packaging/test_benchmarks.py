"""The benchmarks run, verify what they time, and judge it rightly. No test here asserts a time."""

import inspect
import json
import sys
from types import SimpleNamespace

import pytest
import torch

import safeops
from benchmarks import cli, guarded, limits, speed, tables, targets, timing, tiny
from benchmarks.case import Case
from benchmarks.inputs import edge_targets, ids
from benchmarks.models import Decoder
from benchmarks.plan import Plan, WrongResultError
from benchmarks.stock import STOCK
from benchmarks.verification import Reference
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
    report = run("-s", "ops", "--dtype=bfloat16", "--markdown", tmp_path / "a.md", "--plot", tmp_path / "a.png")
    assert {row["op"] for row in report["cases"]} >= {*STOCK_NAMES, "check_finite", "check_range", "torch_scatter"}
    assert {row["op"].endswith("_") == (row["group"] == "in-place") for row in report["cases"]} == {True}
    for row in report["cases"]:
        rivals = set() if "check" in row["tags"] else {"finite-off", "hand-checked"}
        assert set(row["seconds"]) >= {"stock", "safeops", "copy", *rivals}, row
        assert row["speedup"] == row["seconds"]["stock"] / row["seconds"]["safeops"]
    assert (tmp_path / "a.md").read_text(encoding="utf-8").count("| bfloat16 |") == len(report["cases"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_other_sections(run):
    sections = ("small-pages", "reused", "scaling", "faults", "memory")
    report = run(*(f"-s{name}" for name in sections), "--dtype=float32", "-k", f"^{SUM}$", "-k", "768.*out=")
    assert [len(report[cli.SECTIONS[name][0]]) for name in sections] == [2, 1, 1, 1, 2]
    assert len(report["targets"]) == 4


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
    ops = ops - {"convert"} | {*STOCK_NAMES, "check_finite", "check_range"}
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
        run("-s", "ops", "--op=index_fill_")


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


def test_peak_memory_sees_scratch_that_was_freed():
    peak = limits.peak_bytes(timing.Timed(lambda: torch.ones(2**26, dtype=torch.uint8).max()), CPU)
    assert peak == pytest.approx(2**26, rel=0.1)


def row(speedup, *tags, group="core", phase="forward"):
    return {"speedup": speedup, "tags": tags, "group": group, "phase": phase}


def test_verdicts():
    rows = [row(8, "graph max"), row(2, "graph max"), row(1), row(0.5, group="family"), row(0.1, group="in-place")]
    report = cli._empty_report(Plan()) | {"cases": rows, "faults": [{"cost": 1.5}, {"cost": 2.5}]}
    assert [
        (verdict["target"], round(verdict["measured"], 2), verdict["met"]) for verdict in targets.judge(report)
    ] == [
        ("Geometric mean, workloads from models", 2.52, True),
        ("Geometric mean, with every other op", 1.68, False),
        ("Worst case, workloads from models", 1, True),
        ("Worst case, with every other op", 0.5, False),
        ("Graph max", 4, False),
        ("Time with every index bad, worst", 2.5, False),
    ]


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

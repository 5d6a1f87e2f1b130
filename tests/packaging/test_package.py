"""What users rely on from one release to the next."""

import ast
import inspect
import json
import pickle
from pathlib import Path

import pytest
import torch

import safeops
from tests.cases import CASES
from tests.support import ROOT, STOCK_NAMES, fault_of, fields, run_python, run_script, stock

PACKAGE = Path(safeops.__file__).parent
STORED = ROOT / "tests" / "stored"


def public_signatures():
    def show(value):
        if isinstance(value, type) and issubclass(value, BaseException):
            return ""
        parameters = inspect.signature(value).parameters.values()
        return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))

    def walk(module):
        for name in module.__all__:
            value = getattr(module, name)
            yield from walk(value) if inspect.ismodule(value) else [f"{module.__name__}.{name}{show(value)}"]

    return sorted(walk(safeops))


def test_public_names_and_signatures():
    assert public_signatures() == (STORED / "signatures.txt").read_text().splitlines()


def test_every_op_is_in_the_table_of_cases():
    ops = {name for name in safeops.__all__ if "finite" in getattr(getattr(safeops, name), "__annotations__", ())}
    ops -= {"convert", "configure", "options", "guard", "enable"}
    # A CSR pointer is no index, and has other faults. tests/ops/test_segments.py has a table for those functions.
    ops |= {f"torch_scatter.{name}" for name in safeops.torch_scatter.__all__ if not name.endswith(("csr", "install"))}
    assert set(STOCK_NAMES) <= ops <= {case.name for case in CASES}


def test_imports_run_one_way():
    layers = (
        "_loading _torch_internals _native _nested _faults _saved _ops _compile _guard _watch _parallel parallel nn"
    )
    order = [
        *layers.split(),
        "torch_scatter",
        "_convert",
        "_notebook",
        "_pytest_hooks",
        "integrations",
        "_run",
        "_demo",
        "_self_test",
        "_info",
        "__main__",
        "__init__",
    ]
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "safeops":
                targets = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upward += [(own, name) for name in targets if name in order[order.index(own) + 1 :]]
    assert upward == []


def test_the_reference_is_stock():
    assert not any("safeops" in (getattr(op, "__module__", "") or "") for op in vars(stock).values())
    with pytest.raises(IndexError) as caught:
        stock.embedding(torch.tensor([5]), torch.ones(2, 2))
    assert not isinstance(caught.value, safeops.SafeOpsError)


def test_the_witness_bites(stock_sees_no_bad_index):
    scores, bad = torch.ones(2, 3), torch.tensor([0, 3])
    for call in (
        lambda: stock.cross_entropy(scores, bad),
        lambda: scores[bad],
        lambda: torch.sparse_coo_tensor(bad[None], scores[0, :2], (3,), check_invariants=False),
    ):
        with pytest.raises(AssertionError, match="was handed the index 3"):
            call()


def test_a_stored_fault_opens():
    fault = pickle.loads((STORED / "fault.pickle").read_bytes())
    assert type(fault) is safeops.OutOfBoundsError
    assert fields(fault, "position", "valid", "call_site") == ((0, 1), range(3), safeops.CallSite("train.py", 1))
    assert json.loads((STORED / "fault.json").read_text()).items() <= fault.to_dict().items()


def test_a_stored_module_opens():
    module = torch.load(STORED / "embedding.pt", weights_only=False)
    assert module(torch.tensor(2)).tolist() == [4, 5]
    assert (module.finite, module.padding_idx) == ("nan", 0)


def test_a_stored_exported_op_runs():
    spec = (STORED / "embedding_spec.json").read_text().strip()
    fault = fault_of(torch.ops.safeops.embedding, torch.ones(3, 2), torch.tensor([7]), -1, False, False, spec)
    assert fields(fault, "value", "call_site") == (7, ("train.py", 1))


def test_a_stored_exported_program_runs():
    """It holds every primitive, and comes from the oldest torch."""
    program = torch.export.load(STORED / "program.pt2").module()
    ids, table = torch.tensor([3, 1, 1]), torch.arange(12.0).view(4, 3).requires_grad_()
    sums = table.index_add(0, ids, table[ids], alpha=2)
    largest = sums.scatter_reduce(0, ids[:, None].expand(-1, 3), 4 * table[ids], "amax")
    scores = largest[ids] @ sums.t() / 100 + stock.one_hot(ids, 4)
    expected, actual = stock.cross_entropy(scores, ids) + largest[ids].mean(0).sum(), program(ids)
    gradients = torch.autograd.grad(actual, program.table.weight), torch.autograd.grad(expected, table)
    torch.testing.assert_close((actual, gradients[0]), (expected, gradients[1]))
    fault = fault_of(program, torch.tensor([3, 4, 1]))
    assert fields(fault, "position", "value", "module", "call_site") == ((1,), 4, "table", ("train.py", 7))


def test_the_schemas_that_programs_store():
    schemas = [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("safeops::")]
    # The guard defines these as it meets compiled code, and no exported program holds one.
    schemas = [schema for schema in schemas if "(str call_site, bool is_backward" not in schema]
    assert sorted(schemas) == (STORED / "schemas.txt").read_text().splitlines()


def test_importing_patches_nothing():
    result = run_script("""
        import sys, torch, torch.fx, torch.utils.data

        def everything():
            modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
            found = {(module, name): value for module in modules for name, value in list(vars(module).items())}
            for cls in [value for value in found.values() if issubclass(type(value), type)]:
                found |= {(cls, name): value for name, value in vars(cls).items()}
            return {key: value for key, value in found.items() if callable(value)}

        def patched():
            now = everything()
            return sorted({name for (owner, name), value in before.items() if now[owner, name] is not value})

        before = everything()
        import safeops
        safeops.embedding(torch.tensor([1]), torch.ones(3, 2))
        print(patched())
        safeops.configure(on_fault="defer")
        safeops.OutOfBoundsError()
        print(patched())
    """)
    assert result.stdout.splitlines() == ["[]", "['__init__', 'reraise', 'step']"], result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_gpu_check_fails_without_a_gpu(tmp_path):
    result = run_python(ROOT / "scripts" / "gpu-check", "tests", "survival", "--report", tmp_path / "report.json")
    stages = json.loads((tmp_path / "report.json").read_text())["stages"]
    assert (result.returncode, [stage["status"] for stage in stages.values()]) == (1, ["failed", "failed"])
